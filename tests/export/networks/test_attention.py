import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from scipy import ndimage
from timm.layers.cbam import CbamModule

from bcsdk_export.networks.attention import (
    CBAM,
    HDA,
    MSCA,
    SE,
    SMA,
    Attention,
    AttentionConfig,
    add_attention,
)
from bcsdk_export.networks.backbones import load_backbone
from bcsdk_export.networks.network import ImageClassifier
from bcsdk_export.networks.onnx_export import to_onnx


def create_network(name, modules):
    torch.manual_seed(0)
    backbone = load_backbone(name, pretrained=False)
    return ImageClassifier(backbone, 4, neck=add_attention(backbone, modules), taps=[2], norm=True)


def list_attention_types(network):
    return [type(module) for module in network.modules() if isinstance(module, Attention)]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("resnet18", [SMA, MSCA, MSCA, SMA, HDA]),
        ("densenet121", [SMA, MSCA, MSCA, SMA, HDA]),
        ("efficientnet_b0", [SMA, *[MSCA] * 5, SMA, HDA]),
    ],
)
@torch.no_grad()
def test_new_modules_are_identity(name, expected):
    baseline = create_network(name, AttentionConfig(False, False, False))
    network = create_network(name, AttentionConfig())
    assert (list_attention_types(baseline), list_attention_types(network)) == ([], expected)
    pixels = torch.randint(256, (2, 64, 64, 3), dtype=torch.uint8)
    torch.testing.assert_close(network(pixels)[1], baseline(pixels)[1], rtol=1e-3, atol=1e-7)


def test_each_module_can_be_disabled():
    assert list_attention_types(create_network("test_resnet", AttentionConfig(msca=False))) == [
        SMA,
        SMA,
        HDA,
    ]
    assert list_attention_types(
        create_network("test_resnet", AttentionConfig(sma=False, hda=False))
    ) == [MSCA, MSCA]


@pytest.mark.parametrize("module_type", [SE, CBAM])
@torch.no_grad()
def test_generic_modules_fill_every_position_and_are_identity(module_type):
    disabled = AttentionConfig(False, False, False)
    network = create_network(
        "test_resnet", AttentionConfig(False, False, False, module_type is SE, module_type is CBAM)
    )
    assert list_attention_types(network) == [module_type] * 4
    pixels = torch.randint(256, (2, 64, 64, 3), dtype=torch.uint8)
    torch.testing.assert_close(
        network(pixels)[1], create_network("test_resnet", disabled)(pixels)[1]
    )


@torch.no_grad()
def test_cbam_matches_timm_with_doubled_gates():
    module = CBAM(32)
    reference = CbamModule(32, mlp_bias=True).eval()
    maps = torch.randn(2, 32, 6, 7)
    module.channel.squeeze = reference.channel.fc1
    module.channel.excite = reference.channel.fc2
    module.spatial = reference.spatial.conv
    torch.testing.assert_close(module(maps), 2 * reference.spatial(2 * reference.channel(maps)))


@torch.no_grad()
def test_morphological_gradient_matches_scipy():
    module = SMA(8)
    maps = torch.randn(1, 4, 6, 7)
    module.element.normal_()
    for channel, actual in enumerate(module.compute_gradient(maps)[0]):
        image = maps[0, channel].numpy()
        element = module.element[channel].view(3, 3).numpy()
        # SciPy mirrors the element when it dilates.
        dilated = ndimage.grey_dilation(image, structure=element[::-1, ::-1], mode="nearest")
        eroded = ndimage.grey_erosion(image, structure=element, mode="nearest")
        np.testing.assert_allclose(actual, dilated - eroded, atol=1e-5)


@torch.no_grad()
def test_both_engines_match_pytorch_with_trained_attention():
    network = create_network("test_resnet", AttentionConfig())
    for parameter in network.get_parameter_groups()[2]:
        parameter.add_(0.1 * torch.randn_like(parameter))
    data = to_onnx(network, (112, 112, 3))
    model = onnx.load_from_string(data)
    assert {node.domain for node in model.graph.node} == {""}
    assert b".py" not in model.graph.node[0].SerializeToString()
    assert b"site-packages" not in data
    assert b"pkg.torch" not in data

    import openvino

    core = openvino.Core()
    compiled = core.compile_model(core.read_model(data), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    session = onnxruntime.InferenceSession(data)
    for batch_size in (1, 3):
        pixels = torch.randint(256, (batch_size, 112, 112, 3), dtype=torch.uint8)
        inputs = {"pixels": pixels.numpy()}
        for outputs in (session.run(None, inputs), compiled(inputs).to_tuple()):
            for actual, expected in zip(outputs, network(pixels), strict=True):
                np.testing.assert_allclose(actual, expected, atol=1e-4)
