"""The student: a small pretrained backbone with a linear head that is fitted to the teacher."""

import numpy as np
import onnx
from msgspec.structs import replace
from scipy.special import softmax

from bcsdk.bundle import Decision, InputSpec, Manifest, ModelCard, SelfTestCase
from bcsdk.errors import InputError
from bcsdk.runtime.early_exit.cascade import STUDENT
from bcsdk.runtime.early_exit.eligibility import compute_log_odds
from bcsdk.runtime.model import create_local_model
from bcsdk.runtime.pipeline import ExactRunner, Pipeline
from bcsdk.stages.graph import select_stages
from bcsdk.stages.outliers import FEATURE_OUTLIER_REASON
from bcsdk_export.bundling.outlier_detection import OUTLIER_FLAG
from bcsdk_export.common.progress import logger
from bcsdk_export.data.cohort import UNLABELED
from bcsdk_export.optimization.assembly import fit_outlier_stage
from bcsdk_export.optimization.quantization.int8 import simplify_graph
from bcsdk_export.optimization.regression import create_estimator_stage, fit_ridge
from bcsdk_export.optimization.sampling import SamplingOptions, ViewSampler, ViewSamples
from bcsdk_export.optimization.teacher import CandidateNetwork, Teacher
from bcsdk_export.training.calibration import (
    OperatingTargets,
    apply_fusion,
    fit_logistic,
    fit_operating_points,
)


def create_student(teacher: Teacher, backbone_name: str, batched: bool) -> CandidateNetwork:
    """Export a backbone with the input of the largest member, and add it to `teacher.files`.

    Its features are the pooled outputs of its stages. Unless `batched`, its batch size is 1.
    """
    import torch

    from bcsdk_export.networks.backbones import load_backbone
    from bcsdk_export.networks.network import ImageClassifier
    from bcsdk_export.networks.onnx_export import to_onnx

    torch.manual_seed(0)
    largest = max(teacher.members, key=lambda member: len(teacher.files[member.stage.file])).stage
    graph_input = onnx.load_from_string(teacher.files[largest.file]).graph.input[0]
    input_shape = [dim.dim_value for dim in graph_input.type.tensor_type.shape.dim[1:]]
    backbone = load_backbone(backbone_name)
    taps = sorted({block.stage for block in backbone.blocks} - {0})
    graph = to_onnx(ImageClassifier(backbone, 2, taps=taps), input_shape)
    outputs = f"{STUDENT}_backbone", f"{STUDENT}_features"
    stage = replace(largest, outputs=outputs, file=f"fast/{STUDENT}.onnx")
    teacher.files[stage.file] = graph if batched else simplify_graph(graph).SerializeToString()
    return CandidateNetwork(stage, "student", None)


def write_student_bundle(
    teacher: Teacher, backbone_name: str, options: SamplingOptions, output_path: str
) -> ModelCard:
    """Write a bundle of the student alone, with its own thresholds, and return its model card."""
    if not len(teacher.cohort.test):
        raise InputError(
            "the data has only training patients of the bundle, so the student cannot be evaluated"
        )
    student = create_student(teacher, backbone_name, batched=True)
    views = ViewSampler(teacher, [student], {}).collect_views(options)
    logger.info(
        "Distilling from %d views of %d development images",
        len(views.rows),
        len(views.original_indices),
    )
    manifest = _distill_student(teacher, student, views)
    manifest = replace(
        manifest, card=_create_card(teacher, manifest, backbone_name, len(views.rows))
    )
    cases = []
    with teacher.create_bundle(manifest) as bundle:
        model = create_local_model(bundle, teacher.options.get_reference_options())
        for name in teacher.manifest.self_test_images:
            expected = tuple((model.predict(teacher.files[name]).probabilities or {}).values())
            cases.append(SelfTestCase(image=name, expected={STUDENT: expected}))
    manifest = teacher.add_balanced_profile(replace(manifest, self_test=tuple(cases)))
    teacher.save_bundle(manifest, output_path)
    return manifest.card


def _distill_student(teacher: Teacher, student: CandidateNetwork, views: ViewSamples) -> Manifest:
    """Fit the student's head, calibration, thresholds and outlier detection."""
    image_set = teacher.cohort.image_set
    stages = teacher.manifest.stages
    # The student has no table input, so its targets are the teacher's outputs for the image alone.
    image_values = {
        stage.name: views.values[stage.name]
        for stage in stages
        if stage.name in views.values
        and not any("table" in s.inputs for s in select_stages(stages, [stage.name]))
    }
    exact = teacher.classify_cases(image_values, views.stack_probabilities(teacher.members))
    targets = compute_log_odds(exact.values[teacher.decision.probabilities])[:, None]
    fit = fit_ridge(views.values[student.feature_output], targets, image_set.groups[views.rows])
    head = create_estimator_stage(
        teacher, [student.feature_output], [f"{STUDENT}_raw"], [fit.weights, fit.bias[None]]
    )

    indices = views.original_indices
    labels = image_set.truth.labels[views.rows[indices]]
    labels = np.where(labels == UNLABELED, exact.labels[indices], labels)
    out_of_fold = softmax(fit.out_of_fold[indices], axis=2)
    calibration = fit_logistic(out_of_fold, labels, head.outputs, STUDENT)
    is_malignant = image_set.truth.is_malignant_label(labels)
    if is_malignant.all() or not is_malignant.any():
        raise InputError("the student's thresholds need both benign and malignant images")
    malignancy = image_set.truth.classify_cases(apply_fusion(calibration, out_of_fold))[1]
    flags = {name: text for name, text in teacher.decision.flags.items() if name in image_values}
    decision = Decision(
        probabilities=STUDENT,
        operating_points=fit_operating_points(malignancy, is_malignant, OperatingTargets()),
        members={STUDENT: STUDENT},
        flags=flags | {OUTLIER_FLAG: FEATURE_OUTLIER_REASON},
    )
    outlier_stage = fit_outlier_stage(teacher, student, views, OUTLIER_FLAG)
    return replace(
        teacher.manifest,
        name=f"{teacher.manifest.name}-student",
        inputs=InputSpec(teacher.manifest.inputs.image),
        stages=(
            *select_stages(stages, [*student.stage.inputs, *outlier_stage.inputs, *flags]),
            student.stage,
            head,
            calibration,
            outlier_stage,
        ),
        decisions={STUDENT: decision},
    )


def _create_card(
    teacher: Teacher, manifest: Manifest, backbone_name: str, view_count: int
) -> ModelCard:
    """Evaluate the student and the teacher on the test set, and record both in a new card."""
    cohort = teacher.cohort
    original = teacher.manifest
    batches = list(cohort.image_set.get_cases(cohort.test).split_by_files(1))
    pipelines = {
        STUDENT: Pipeline(ExactRunner(manifest, teacher.build_exact_stage)),
        original.name: Pipeline(ExactRunner(original, teacher.build_exact_stage, teacher.rule)),
    }
    outputs = {
        name: np.concatenate([pipeline.predict_batch(batch).probabilities for batch in batches])
        for name, pipeline in pipelines.items()
    }
    truth = cohort.image_set.truth.take(cohort.test)
    is_valid = np.isfinite(outputs[STUDENT] + outputs[original.name]).all(axis=1)
    agrees = np.equal(*(truth.classify_cases(p[is_valid])[0] for p in outputs.values()))
    rows = np.flatnonzero(is_valid & (truth.labels != UNLABELED))
    note = (
        f"The student is {backbone_name} with a head distilled from {original.name} on "
        f"{view_count} views. It has passed no gate: it gives the same label for {agrees.sum()} of "
        f"{len(agrees)} reserved images. The metrics are from the {len(rows)} that have labels."
    )
    hashes = original.card.training["patients"] | {"held_out": {}, "searched_only": False}
    return ModelCard(
        intended_use=original.card.intended_use,
        training_data=original.card.training_data,
        notes=(note,),
        metrics={
            f"{name}, reserved": truth.take(rows).compute_card_metrics(probabilities[rows])
            for name, probabilities in outputs.items()
            if len(rows)
        },
        training={"student": backbone_name, "patients": hashes},
    )
