import pytest
import timm
import torch

from bcsdk.errors import UsageError
from bcsdk_export.networks.backbones import load_backbone
from bcsdk_export.networks.network import ImageClassifier


@pytest.mark.parametrize(
    "name", ["test_resnet", "densenet121", "test_efficientnet", "lcnet_035", "test_convnext"]
)
@torch.no_grad()
def test_blocks_match_timm(name):
    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=0).eval()
    torch.manual_seed(0)
    backbone = load_backbone(name, pretrained=False)
    pixels = torch.randint(256, (2, 32, 32, 3), dtype=torch.uint8)
    images = (pixels / 255 - torch.tensor(backbone.mean)) / torch.tensor(backbone.std)
    expected = model.forward_features(images.permute(0, 3, 1, 2)).mean((2, 3))
    for trainable in (0, 2, None):
        features = ImageClassifier(backbone, 2, trainable=trainable)(pixels)[1]
        torch.testing.assert_close(features, expected, rtol=1e-3, atol=1e-4 * expected.abs().max())


@torch.no_grad()
def test_grayscale_input_equals_three_equal_channels():
    network = ImageClassifier(load_backbone("test_resnet", pretrained=False), 4)
    grayscale = torch.randint(256, (2, 32, 32, 1), dtype=torch.uint8)
    torch.testing.assert_close(network(grayscale), network(grayscale.repeat(1, 1, 1, 3)))


@pytest.mark.parametrize(
    ("name", "message"), [("resnet5O", "not a timm model"), ("test_vit", "choose a CNN")]
)
def test_load_backbone_rejects_unsupported_model(name, message):
    with pytest.raises(UsageError, match=message):
        load_backbone(name, pretrained=False)


def test_download_error_names_remedy(monkeypatch):
    def raise_network_error(*_, **__):
        raise OSError("no route\nmore detail")

    monkeypatch.setattr(timm, "create_model", raise_network_error)
    with pytest.raises(UsageError, match=r"weights of resnet50 \(no route\).*HF_HOME"):
        load_backbone("resnet50")
