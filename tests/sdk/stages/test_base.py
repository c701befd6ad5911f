"""The interface that every stage declares."""

from typing import get_args

import msgspec
import numpy as np
import pytest

import bcsdk_kernels
from bcsdk.stages import AnyStage, LbpHistogram, Stage
from support.invalid_bundles import MODELS


@pytest.mark.parametrize("model_name", MODELS)
def test_kind_and_files_match_manifest(model_name):
    manifest, _, _ = MODELS[model_name]()
    assert manifest["stages"]
    for entry in manifest["stages"]:
        stage = msgspec.convert(entry, AnyStage)
        assert stage.kind == entry["kind"]
        assert stage.files == ((entry["file"],) if "file" in entry else ())


@pytest.mark.parametrize("stage_class", get_args(AnyStage))
def test_exactly_per_case_stages_declare_output_specs(stage_class):
    assert (stage_class.get_output_specs is not Stage.get_output_specs) == stage_class.per_case


@pytest.mark.parametrize("method", ["default", "ror", "uniform", "nri_uniform"])
@pytest.mark.parametrize("points", [1, 4, 8])
def test_lbp_bin_count_matches_kernel(method, points):
    stage = LbpHistogram(inputs=("image",), outputs=("lbp",), points=points, method=method)
    histogram = bcsdk_kernels.lbp_histogram(np.zeros((1, 1), np.uint8), points, 1, method)
    assert stage.bin_count == histogram.size
