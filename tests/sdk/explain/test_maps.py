"""Compare class activation maps with gradients from PyTorch."""

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from torch.nn import functional

import bcsdk
from bcsdk.bundle.archive import Bundle
from bcsdk.bundle.manifest import Decision, OperatingPoint
from bcsdk.stages import LinearEstimator, Network, Resize, Select
from bcsdk_export.bundling.outlier_detection import serialize_array
from bcsdk_export.networks.attention import HDA, SMA, AttentionConfig, add_attention
from bcsdk_export.networks.backbones import load_backbone
from bcsdk_export.networks.network import ImageClassifier
from bcsdk_export.networks.onnx_export import to_onnx
from bcsdk_export.recipes.mammo_fusion.branches import create_small_cnn
from support.bundles import write_image_bundle
from support.ensemble import make_graph
from support.tissue import make_tissue_image, save_image

OPERATING_POINTS = {"standard": OperatingPoint(0.5, (0.45, 0.55))}
NETWORK_STAGE = Network(inputs=("small",), outputs=("net",), file="net.onnx")


@pytest.fixture
def explain_graph(run_explain, tmp_path):
    """Explain an image with a bundle of `graph`. Return the case, and the image as a batch."""

    def run(graph, side, *argv, stages=(NETWORK_STAGE,), **changes):
        width, height = side if isinstance(side, tuple) else (side, side)
        resize = Resize(inputs=("image",), outputs=("small",), width=width, height=height)
        output = stages[-1].name
        decision = Decision(
            probabilities=output, operating_points=OPERATING_POINTS, members={"net": output}
        )
        graph = onnx.load_from_string(graph) if isinstance(graph, bytes) else graph
        write_image_bundle(
            "m.bcsdk", graph, stages=(resize, *stages), decisions={"a": decision}, **changes
        )
        save_image(pixels := make_tissue_image(0.5, 1, width, height), tmp_path / "a.png")
        (case,) = run_explain("m.bcsdk", "a.png", *argv)
        expected = bcsdk.load("m.bcsdk", threads=1).predict("a.png").probability
        assert case["result"]["probability"] == pytest.approx(expected, abs=1e-5)
        return case, torch.tensor(pixels[None])

    return run


def get_cells(case):
    (view,) = case["maps"]["networks"]["net"]["views"]
    return np.array(view["cells"])


def compute_grad_cam(score, maps):
    """Return Grad-CAM (Selvaraju et al.) before the ReLU, times the number of positions."""
    (gradient,) = torch.autograd.grad(score, maps, retain_graph=True)
    return (gradient.sum((2, 3), keepdim=True) * maps).sum(1)[0].detach().numpy()


def assert_matches_reference(actual, reference, log_odds):
    assert np.ptp(reference) > 0.2
    assert actual == pytest.approx(reference - reference.mean() + log_odds.item(), abs=0.005)


def run_with_hooks(modules, network, pixels):
    outputs = []
    for module in modules:
        module.register_forward_hook(lambda _, __, output: outputs.append(output))
    return network.run_tail(network.run_trunk(pixels))[0][0], outputs


def test_attention_network_matches_grad_cam_and_reports_gates(explain_graph):
    torch.manual_seed(0)
    backbone = load_backbone("test_resnet", pretrained=False)
    network = ImageClassifier(
        backbone, 4, neck=add_attention(backbone, AttentionConfig()), norm=True
    )
    with torch.no_grad():
        for parameter in network.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
        network.head.linear.weight *= 10
    graph = to_onnx(network, (96, 128, 3))
    names = "normal", "benign", "in situ", "invasive"
    case, pixels = explain_graph(graph, (128, 96), classes=names, malignant=names[2:])
    gates = [m.gate for m in network.modules() if isinstance(m, SMA)]
    gates += [m.spatial for m in network.modules() if isinstance(m, HDA)]
    logits, (*gate_logits, last_map) = run_with_hooks([*gates, network.neck], network, pixels)

    malignancy = logits[2:].logsumexp(0) - logits[:2].logsumexp(0)
    assert_matches_reference(get_cells(case), compute_grad_cam(malignancy, last_map), malignancy)
    attention = case["maps"]["networks"]["net"]["attention"]
    assert len(attention) == 3
    for gate, scores in zip(attention, gate_logits, strict=True):
        extremes = [value.item() for value in scores.sigmoid().aminmax()]
        assert [gate["least"], gate["most"]] == pytest.approx(extremes, abs=1e-4)
        assert bcsdk.read_image(case["path"] / gate["file"]).shape == (96, 128, 3)

    case, _ = explain_graph(
        graph, (128, 96), "--class", "normal", classes=names, malignant=names[2:]
    )
    normal = logits[0] - logits[1:].logsumexp(0)
    assert_matches_reference(get_cells(case), compute_grad_cam(normal, last_map), normal)


def test_flattened_map_matches_gradient_times_activation(explain_graph):
    torch.manual_seed(0)
    network = ImageClassifier(create_small_cnn(32, "relu"), 2)
    with torch.no_grad():
        network.head.linear.weight *= 10
    case, pixels = explain_graph(to_onnx(network, (32, 32, 3)), 32)
    logits, (last_map,) = run_with_hooks([network.blocks[-2]], network, pixels)
    (gradient,) = torch.autograd.grad(logits[1], last_map)
    assert_matches_reference(
        get_cells(case), 16 * (gradient * last_map).sum(1)[0].detach().numpy(), logits[1]
    )


# In the style of other exporters: a batch size of 1, a hidden layer and a sigmoid.
TWO_SCALE_GRAPH = """
<ir_version: 8, opset_import: ["" : 13]>
net (uint8[1, {side}, {side}, 3] pixels) => (float[1, 2] probabilities) {{
    planes = Transpose <perm = [0, 3, 1, 2]> (pixels)
    floats = Cast <to = 1> (planes)
    fine = Conv <strides = [2, 2]> (floats, first)
    coarse = Conv <strides = [3, 3], pads = [1, 1, 1, 1]> (fine, second)
    early = {pool} (fine)
    late = ReduceMean <axes = [2, 3]> (coarse)
    both = Concat <axis = 1> (early, late)
    shape = Constant <value_ints = [1, 8]> ()
    features = Reshape (both, shape)
    hidden = Gemm (features, third)
    activated = Tanh (hidden)
    score = Gemm (activated, fourth, bias)
    malignant = Sigmoid (score)
    one = Constant <value_float = 1.0> ()
    benign = Sub (one, malignant)
    probabilities = Concat <axis = 1> (benign, malignant)
}}
"""


def create_two_scale_graph(side, bias=0.0, pool="GlobalAveragePool"):
    torch.manual_seed(0)
    weights = {
        "first": torch.randn(4, 3, 2, 2) / 500,
        "second": torch.randn(4, 4, 3, 3) / 6,
        "third": torch.randn(8, 6) / 4,
        "fourth": torch.randn(6, 1),
        "bias": torch.tensor([bias]),
    }
    model = onnx.parser.parse_model(TWO_SCALE_GRAPH.format(side=side, pool=pool))
    model.graph.initializer.extend(
        numpy_helper.from_array(v.numpy(), k) for k, v in weights.items()
    )
    return model, weights


# The two maps' cells align, do not align, and have a dynamic size; then a saturated output.
@pytest.mark.parametrize(
    ("declared_side", "side", "bias"),
    [(24, 24, 0.0), (20, 20, 0.0), ("n", 36, 0.0), (24, 24, 30.0)],
)
@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
def test_activations_sum_over_all_feature_maps(explain_graph, declared_side, side, bias, engine):
    model, weights = create_two_scale_graph(declared_side, bias)
    case, pixels = explain_graph(model, side, "--engine", engine)
    fine = functional.conv2d(pixels.permute(0, 3, 1, 2).float(), weights["first"], stride=2)
    coarse = functional.conv2d(fine, weights["second"], stride=3, padding=1).requires_grad_()
    fine.requires_grad_()
    features = torch.cat([fine.mean((2, 3)), coarse.mean((2, 3))], 1)
    score = ((features @ weights["third"]).tanh() @ weights["fourth"])[0, 0] + bias
    early = compute_grad_cam(score, fine)
    count = coarse.shape[2]
    early = np.kron(early, np.ones((count, count))).reshape(count, side // 2, count, side // 2)
    assert_matches_reference(
        get_cells(case), compute_grad_cam(score, coarse) + early.mean(axis=(1, 3)), score
    )


def test_network_without_map_reports_reason(explain_graph):
    case, _ = explain_graph(create_two_scale_graph(24, pool="GlobalMaxPool")[0], 24)
    assert (case["maps"]["networks"], case["maps"]["consensus"]) == ({}, None)
    assert "does not end by averaging" in case["maps"]["missing"]["net"]
    assert "No map for net" in (case["path"] / "index.html").read_text()


def test_map_follows_class_reordering(explain_graph):
    original, _ = explain_graph(make_graph(0), 32)
    swap = Select(inputs=("net",), outputs=("swapped",), columns=(1, 0))
    same, _ = explain_graph(
        make_graph(0), 32, stages=(NETWORK_STAGE, swap), classes=("malignant", "benign")
    )
    opposite, _ = explain_graph(make_graph(0), 32, stages=(NETWORK_STAGE, swap))
    assert get_cells(same) == pytest.approx(get_cells(original), abs=1e-3)
    assert get_cells(opposite) == pytest.approx(-get_cells(original), abs=1e-3)


def test_student_map_uses_linear_estimator(explain_graph):
    head = np.random.default_rng(5).normal(size=(16, 2))
    reference, _ = explain_graph(make_graph(0, head=head, bias=(0, 1)), 32)
    stages = (
        Network(inputs=("small",), outputs=("unused", "features"), file="net.onnx"),
        LinearEstimator(inputs=("features",), outputs=("student",), file="head.npy"),
    )
    files = {"head.npy": serialize_array(np.vstack([head, (0, 1)]))}
    student, _ = explain_graph(make_graph(0), 32, stages=stages, files=files)
    assert get_cells(student) == pytest.approx(get_cells(reference), abs=0.005)


def test_large_network_is_split_and_compiled_once(explain_graph, run_explain, monkeypatch):
    model = onnx.load_from_string(make_graph(3))
    model.graph.initializer.append(numpy_helper.from_array(np.ones(1 << 19, np.float32), "unused"))
    first, _ = explain_graph(model, 32)

    def read_file(bundle, name, original=Bundle.read_file):
        assert name != "net.onnx"
        return original(bundle, name)

    monkeypatch.setattr(Bundle, "read_file", read_file)
    assert run_explain("m.bcsdk", "a.png")[0]["maps"] == first["maps"]
