"""The tensors at the partition boundary: their specs, validation and predictions."""

from typing import get_args

import numpy as np
import pytest

import bcsdk
from bcsdk.bundle.input_spec import ImageInput, InputSpec
from bcsdk.bundle.manifest import Decision, OperatingPoint
from bcsdk.inputs.batch import CaseBatch
from bcsdk.inputs.prepared import GraphPartition
from bcsdk.stages import (
    AnyStage,
    BreastCrop,
    Clahe,
    ColorStatistics,
    Gaussian,
    Join,
    LbpHistogram,
    Median,
    Morphology,
    PillowResize,
    Resize,
    SizeOutlier,
    StainOutlier,
    Stretch,
)
from bcsdk.stages.graph import StageGraph
from bcsdk_export.common.threads import create_training_context
from bcsdk_export.recipes.attention_ensemble.views import ViewConfig, create_view_stages
from bcsdk_export.synthetic import generate_breast
from support.bundles import write_image_bundle
from support.server import start_server
from support.tissue import make_tissue_image

GRAYSCALE_STAGES = [
    SizeOutlier(inputs=("image",), outputs=("size",), min_side=10, max_side=20),
    BreastCrop(inputs=("image",), outputs=("breast",)),
    Resize(inputs=("breast",), outputs=("small",), width=40, height=30),
    PillowResize(inputs=("image",), outputs=("center",), width=20, height=24, shorter_side=32),
    Clahe(inputs=("small",), outputs=("equalized",)),
    Stretch(inputs=("small",), outputs=("stretched",)),
    Gaussian(inputs=("small",), outputs=("blurred",), sigma=1),
    Median(inputs=("small",), outputs=("median",), radius=1),
    Morphology(inputs=("small",), outputs=("eroded",), operation="erode", radius=1),
    LbpHistogram(
        inputs=("equalized",), outputs=("texture",), radii=(1, 2), method="nri_uniform", cells=3
    ),
]
TILED_STAGES = [
    *create_view_stages(ViewConfig(size=32, view="tiled"), is_histology=True),
    StainOutlier(inputs=("small",), outputs=("stain",), limit=0.2),
    ColorStatistics(inputs=("small",), outputs=("colors",)),
]


@pytest.mark.parametrize(
    ("stages", "image"),
    [(GRAYSCALE_STAGES, generate_breast(256, 200, 0)), (TILED_STAGES, make_tissue_image(0.5, 0))],
)
def test_stage_outputs_match_declared_specs(tmp_path, stages, image):
    names = ("image", *(name for stage in stages for name in stage.outputs))
    stages = (*stages, Join(inputs=names, outputs=("all",)))
    points = {"standard": OperatingPoint(0.5, (0.4, 0.6))}
    path = write_image_bundle(
        tmp_path / "a.bcsdk",
        inputs=InputSpec(ImageInput(subject="any", color=image.ndim == 3)),
        stages=stages,
        decisions={"all": Decision(probabilities="all", operating_points=points)},
    )
    partition = GraphPartition(bcsdk.load(path).manifest)
    graph = StageGraph(stages, ["all"], lambda stage: stage.build(create_training_context()))
    assert sorted(partition.tensor_specs) == sorted(names)
    assert len(partition.parse_case(graph.prepare_image(image))) == 1


def test_every_per_case_stage_kind_is_covered():
    expected = {stage_class for stage_class in get_args(AnyStage) if stage_class.per_case}
    assert {type(stage) for stage in (*GRAYSCALE_STAGES, *TILED_STAGES)} == expected


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return bcsdk.load(write_image_bundle(tmp_path_factory.mktemp("partition") / "a.bcsdk"))


def test_prepared_case_has_same_result_as_its_image(model):
    partition = GraphPartition(model.manifest)
    images = [make_tissue_image(grade, 0) for grade in (0.1, 0.9)]
    first = partition.parse_case(model.executor.exact_runner.graph.prepare_image(images[0]))
    batch = CaseBatch.from_batches([first, model.parser.parse_cases(images[1:])])
    assert list(model.predict_batch(batch)) == list(model.predict_many(images))


@pytest.mark.parametrize(
    "tensors",
    [
        {},
        {"small": np.zeros((16, 16, 3), np.uint8), "extra": np.zeros(1)},
        {"small": np.zeros((16, 16, 3), np.float32)},
        {"small": np.zeros((16, 17, 3), np.uint8)},
        {"small": np.zeros((1, 16, 16, 3), np.uint8)},
    ],
)
def test_mismatched_tensors_are_rejected(model, tensors):
    with pytest.raises(bcsdk.InputError, match="small"):
        GraphPartition(model.manifest).parse_case(tensors)


def test_blank_prepared_image_is_an_error(tmp_path):
    images = np.stack([np.full((16, 16, 3), 255, np.uint8), make_tissue_image(0.5, 0)[:16, :16]])
    with start_server(write_image_bundle(tmp_path / "a.bcsdk")) as server:
        results = server.get_results("colour", {"prepared:small": images})
    assert [result.error for result in results] == ["the image is blank", None]
