"""The extension points of `create_local_executor`, and the lifetime of what it creates."""

import gc
import weakref

import numpy as np
import pytest

import bcsdk
from bcsdk.bundle.archive import Bundle
from bcsdk.engines.base import RuntimeOptions
from bcsdk.loading import LoadOptions, load_model
from bcsdk.runtime.model import create_local_model
from support.bundles import LARGE_BUNDLE_IMAGES
from support.tables import WDBC


def test_wrap_stage_wraps_each_stage_once_and_loads_no_network(large_bundle):
    wrapped = []
    calls = []

    def wrap_stage(stage, function):
        wrapped.append(stage.name)
        return lambda *inputs: calls.append(stage.name) or function(*inputs)

    bcsdk.load(large_bundle)  # runs the self-test
    model = load_model(large_bundle, LoadOptions(threads=1), wrap_stage=wrap_stage)
    assert not model.executor.sessions.lazy_sessions["net.onnx"].is_loaded
    model.predict(LARGE_BUNDLE_IMAGES[0])
    assert wrapped == calls == ["small", "net"]


@pytest.mark.parametrize("value", [np.nan, 1.5])
def test_output_that_is_no_probability_fails_case(value):
    def wrap_stage(stage, function):
        return (lambda *_: np.full((1, 2), value)) if stage.name == "stack" else function

    model = load_model("wdbc", LoadOptions(), wrap_stage=wrap_stage)
    with pytest.raises(bcsdk.InputError, match=rf"not a probability in \[0, 1\]; got {value}"):
        model.predict(WDBC.data[0])


def test_extra_outputs_return_values_of_other_rules(full_bundle, image_paths):
    cases = [{"image": image_paths[0], "a": 1, "b": 2}, {"a": 1, "b": 0}]
    with Bundle(full_bundle) as bundle:
        model = create_local_model(bundle, RuntimeOptions(1), extra_outputs=["product", "net"])
    batch = model.parser.parse_cases(cases)
    values = model.predict_batch(batch).values
    expected = bcsdk.load(full_bundle, rule="product").predict_batch(batch)
    assert expected.values == {}
    np.testing.assert_allclose(values["product"], expected.probabilities)
    assert np.isnan(values["net"]).tolist() == [[False, False], [True, True]]


def test_worker_count_option_overrides_default():
    with Bundle("wdbc") as bundle:
        assert create_local_model(bundle, RuntimeOptions(2)).worker_count == 2
        assert create_local_model(bundle, RuntimeOptions(2, worker_count=1)).worker_count == 1


@pytest.mark.parametrize("profile", ["exact", "fast"])
def test_dropped_model_frees_sessions_without_garbage_collection(
    fast_bundle, held_out_images, profile
):
    gc.disable()
    try:
        model = bcsdk.load(fast_bundle, threads=1, profile=profile)
        model.predict(held_out_images[0])
        session = weakref.ref(model.executor.sessions.lazy_sessions["light.onnx"])
        del model
        assert session() is None
    finally:
        gc.enable()
