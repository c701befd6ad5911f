"""The bundle being optimized: its exact pipeline, its networks, and approximations of them."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Literal, get_args

import numpy as np
import onnx
from msgspec.structs import replace

from bcsdk.bundle import Bundle, Manifest
from bcsdk.engines.base import RuntimeOptions
from bcsdk.errors import InputError, UsageError
from bcsdk.runtime.decision import DecisionPolicy
from bcsdk.runtime.early_exit.balanced import BalancedRunner, select_precision
from bcsdk.runtime.early_exit.cascade import CascadeRunner
from bcsdk.runtime.early_exit.criterion import ExitCriterion, ExitDecision
from bcsdk.runtime.executor import is_balanced_faster
from bcsdk.runtime.pipeline import ExactRunner
from bcsdk.runtime.sessions import get_default_worker_count
from bcsdk.stages import BuildContext, FeatureOutlier, Network, Stage, StageBuilder
from bcsdk.stages.graph import StageValues, select_stages
from bcsdk.types import Array
from bcsdk_export.bundling import outlier_detection
from bcsdk_export.bundling.balanced import add_balanced_profile
from bcsdk_export.bundling.writer import (
    create_in_memory_bundle,
    read_derived_manifest,
    remove_fast_profile,
    save_bundle,
)
from bcsdk_export.common.progress import logger
from bcsdk_export.data.cohort import Cohort, load_cohort
from bcsdk_export.data.splits import DataSplit

# In order of increasing fidelity. "mixed" is INT8 after the first layers, and "fp32" is the member
# itself on a downscaled decode.
NetworkKind = Literal["student", "int8", "mixed", "bfloat16", "float16", "fp32", "exact"]

_MIN_PATIENT_COUNT = 3  # so that each cross-validation fold trains on at least 2


@dataclasses.dataclass(frozen=True)
class CandidateNetwork:
    """A network that the fast profile may run. Its outputs are probabilities and features."""

    stage: Network
    kind: NetworkKind
    member_index: int | None  # the member of the teacher that it computes; None for the student

    @property
    def name(self) -> str:
        """The name of its probability output."""
        return self.stage.name

    @property
    def feature_output(self) -> str:
        """The name of its feature output."""
        return self.stage.outputs[1]

    @property
    def fidelity(self) -> int:
        """The rank of `kind`. A higher rank is closer to the exact member."""
        return get_args(NetworkKind).index(self.kind)


class Teacher:
    """The exact profile of a bundle under one rule and operating point, and its data.

    `manifest` is the bundle's manifest without a fast profile, and with outlier detection and new
    margins. `files` holds the bundle's files, and every file that the optimization creates.
    """

    def __init__(
        self,
        bundle: Bundle,
        data_paths: Sequence[str],
        options: RuntimeOptions,
        rule: str | None = None,
        operating_point: str | None = None,
    ) -> None:
        # One thread per network keeps the measured CPU times stable on a loaded machine.
        self.options = dataclasses.replace(options, threads=1)
        self.worker_count = get_default_worker_count(options)
        manifest = remove_fast_profile(read_derived_manifest(bundle))
        self.rule = manifest.resolve_rule(rule)
        self.operating_point = manifest.resolve_operating_point(rule, operating_point)
        self.cohort = load_cohort(data_paths, manifest)
        image_set = self.cohort.image_set
        if not manifest.card.training.get("patients"):
            manifest = _record_search_patients(manifest, self.cohort)
        trained_rows = image_set.find_listed_rows(manifest.card.training["patients"], "trained")
        if (count := len(set(image_set.groups[trained_rows]))) < _MIN_PATIENT_COUNT:
            raise InputError(
                f"the data contains {count} of the bundle's training patients, and the minimum is "
                f"{_MIN_PATIENT_COUNT}; pass the data that it was trained on"
            )
        self.files = {name: bundle.read_file(name) for name in manifest.files}
        if not outlier_detection.has_outlier_detection(manifest):
            logger.info("Fitting outlier detection to the training images")
            manifest = outlier_detection.add_outlier_detection(manifest, self.files, image_set)

        self.decision = manifest.decisions[self.rule]
        required_stages = select_stages(manifest.stages, self.decision.value_names)
        networks = {
            network: outlier_detection.add_feature_output(network)
            for network in _find_replaceable_networks(required_stages, self.files)
        }
        if not networks:
            raise UsageError(f"{manifest.name} has no network with a feature output to learn from")
        stages = tuple(networks.get(s, s) if isinstance(s, Network) else s for s in manifest.stages)
        self.manifest = self.add_balanced_profile(replace(manifest, stages=stages))
        self.members = [CandidateNetwork(s, "exact", i) for i, s in enumerate(networks.values())]
        self.build_exact_stage = self._create_stage_builder(self.options)
        # The fast profile runs on top of balanced where that is the default.
        self.build_stage = self.build_exact_stage
        int16_options = self.options.get_int16_options()
        if int16_options and is_balanced_faster(self.manifest):
            build_int16_stage = self._create_stage_builder(int16_options)
            self.build_stage = select_precision(self.manifest, self.build_stage, build_int16_stage)
        policy = DecisionPolicy(
            self.decision, manifest.classes, manifest.malignant, self.operating_point
        )
        self.criterion = ExitCriterion(
            stages, policy, [member.name for member in self.members], self.build_stage
        )

    def add_balanced_profile(self, manifest: Manifest) -> Manifest:
        """Return `manifest` with margins that are measured on the development images."""
        cases = self.cohort.image_set.get_cases(self.cohort.development)
        return add_balanced_profile(manifest, self.files, cases)

    def create_exact_runner(self, manifest: Manifest) -> ExactRunner:
        """Create the exact profile's runner, for this rule and operating point."""
        return ExactRunner(manifest, self.build_exact_stage, self.rule, self.operating_point)

    def create_cascade_runner(self, manifest: Manifest) -> CascadeRunner:
        """Create the runner of `manifest.fast`, as this device would load it."""
        runner = self.create_exact_runner(manifest)
        if self.build_stage is not self.build_exact_stage:
            runner = BalancedRunner(runner, self.build_stage)
        return CascadeRunner(runner, self.options)

    def create_approximation(
        self, member: CandidateNetwork, kind: NetworkKind, graph: bytes | None = None
    ) -> CandidateNetwork:
        """Create a candidate for `member` that runs `graph`, or the member's own graph."""
        name = f"{member.name}_{kind}"
        outputs = name, f"{name}_features"
        stage = replace(member.stage, outputs=outputs, bfloat16=kind == "bfloat16")
        if graph is not None:
            stage = replace(stage, file=f"fast/{name}.onnx")
            self.files[stage.file] = graph
        return CandidateNetwork(stage, kind, member.member_index)

    def classify_cases(self, values: StageValues, member_probabilities: Array) -> ExitDecision:
        """Apply the exact decision to (cases, members, classes) probabilities and other values."""
        error_factors = np.ones((1, *member_probabilities.shape[1:]))
        return self.criterion.evaluate(
            values, member_probabilities, error_factors, has_skipped_members=False
        )

    def create_bundle(self, manifest: Manifest) -> Bundle:
        """Create an in-memory bundle of `manifest` and the files that it uses."""
        return create_in_memory_bundle(manifest, self._select_files(manifest))

    def save_bundle(self, manifest: Manifest, output_path: str) -> None:
        """Write a bundle of `manifest` and the files that it uses."""
        save_bundle(manifest, self._select_files(manifest), output_path)

    def _create_stage_builder(self, options: RuntimeOptions) -> StageBuilder:
        context = BuildContext(options, self.files.__getitem__)
        return functools.cache(lambda stage: stage.build(context))

    def _select_files(self, manifest: Manifest) -> dict[str, bytes]:
        names = {name for stage in manifest.stages for name in stage.files}
        names.update(case.image for case in manifest.self_test if case.image)
        return {name: content for name, content in self.files.items() if name in names}


def _record_search_patients(manifest: Manifest, cohort: Cohort) -> Manifest:
    """List the development patients as the training patients of a model whose card lists none."""
    note = (
        "The model's own training patients are not known. If they were among those passed to "
        "`bcsdk optimize`, fast may agree with exact less often than its gate measured."
    )
    logger.info(note)
    hashes = cohort.image_set.hash_patients(DataSplit(cohort.development, cohort.test, []))
    training = manifest.card.training | {"patients": hashes | {"searched_only": True}}
    card = replace(manifest.card, notes=(*manifest.card.notes, note), training=training)
    return replace(manifest, card=card)


def _find_replaceable_networks(stages: Sequence[Stage], files: dict[str, bytes]) -> list[Network]:
    """Find the networks that have a feature output which only outlier detection may read."""
    inputs = {name for s in stages if not isinstance(s, FeatureOutlier) for name in s.inputs}
    return [
        network
        for network in outlier_detection.find_image_networks(stages, files)
        if inputs.isdisjoint(network.outputs[1:])
        and len(onnx.load_from_string(files[network.file]).graph.output) > 1
    ]
