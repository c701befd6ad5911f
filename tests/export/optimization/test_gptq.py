import numpy as np
from onnx import numpy_helper

from bcsdk_export.optimization.quantization.gptq import round_weights, select_activation_range


def test_round_weights_gives_7_bits_with_less_error_than_round_to_nearest():
    rng = np.random.default_rng(0)
    patches = 3 + rng.normal(size=(4000, 10)) @ rng.normal(size=(10, 150))
    calibration, held_out = np.split(patches + rng.normal(0, 0.05, patches.shape), 2)
    original = rng.normal(size=(8, 150, 1, 1)).astype(np.float32)
    tensors = numpy_helper.from_array(original), numpy_helper.from_array(np.zeros(8, np.float32))
    scales = round_weights(*tensors, calibration)[:, None]
    weights, bias = (numpy_helper.to_array(tensor).squeeze() for tensor in tensors)
    np.testing.assert_allclose(weights / scales, np.rint(weights / scales).clip(-64, 64), atol=1e-4)
    original = original.squeeze()
    gptq_errors = held_out @ (weights - original).T + bias
    nearest_errors = held_out @ (np.rint(original / scales) * scales - original).T
    assert np.abs(gptq_errors).mean() < np.abs(nearest_errors).mean() / 3


def test_activation_range_excludes_values_that_relu_clips():
    values = np.random.default_rng(0).uniform(-20, 1, (20, 1026))
    assert select_activation_range(values, None)["rmin"] < -19
    assert -1.1 < select_activation_range(values, np.full_like(values, 0.5))["rmin"] < -0.5
