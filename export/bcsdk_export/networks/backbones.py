"""timm backbones, split into sequential blocks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import timm
import torch
from timm.models import DenseNet, EfficientNet, MobileNetV3, ResNet
from torch import Tensor, nn

from bcsdk.errors import UsageError

_PROBE_SIZE = 64


@dataclass
class Block:
    """A unit that is frozen or trained as a whole. Stage 0 is the stem."""

    module: nn.Module
    stage: int
    channels: int


@dataclass
class Backbone:
    """A feature extractor, with the normalization that its weights expect."""

    name: str
    blocks: list[Block]
    family: str = "other"
    pretrained: bool = False
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    std: tuple[float, ...] = (0.25, 0.25, 0.25)

    @property
    def short_name(self) -> str:
        """The name without its pretrained weights tag."""
        return self.name.partition(".")[0]

    @property
    def stages(self) -> list[int]:
        """The stage numbers, without the stem."""
        return sorted({block.stage for block in self.blocks} - {0})

    def get_last_block_index(self, stage: int) -> int:
        """Return the index of the last block of `stage`."""
        last_indices = {block.stage: index for index, block in enumerate(self.blocks)}
        if stage not in last_indices:
            raise UsageError(f"{self.name} has stages {sorted(last_indices)}, not {stage}")
        return last_indices[stage]

    def truncate_after(self, stage: int) -> Backbone:
        """Return a backbone that ends with `stage`, and shares this one's modules."""
        return replace(self, blocks=self.blocks[: self.get_last_block_index(stage) + 1])


def load_backbone(name: str, pretrained: bool = True) -> Backbone:
    """Load a timm CNN. Only ResNets, DenseNets, EfficientNets and MobileNets are split."""
    if not timm.is_model(name) or ("." in name and not timm.list_pretrained(name)):
        raise UsageError(
            f"{name!r} is not a timm model; expected a name such as 'resnet50.a1_in1k'"
        )
    try:
        model = timm.create_model(name, pretrained=pretrained, num_classes=0).eval()
    except Exception as error:  # the hub client does not wrap its transport errors
        raise UsageError(
            f"cannot get the weights of {name} ({str(error).splitlines()[0]}); connect once, or "
            "copy the Hugging Face cache from a machine that has them and set HF_HOME"
        ) from error

    family, parts = _split_model(model)
    blocks = []
    maps = torch.zeros(1, 3, _PROBE_SIZE, _PROBE_SIZE)
    for stage, module in parts:
        try:
            with torch.no_grad():
                maps = module(maps)
        except (AssertionError, RuntimeError) as error:
            raise UsageError(f"{name} takes one image size only; choose a CNN") from error
        blocks.append(Block(module, stage, maps.shape[1]))
    if maps.ndim != 4 or maps.shape[1] != model.num_features:
        raise UsageError(f"{name} does not output a feature map; choose a CNN")
    pretrained_config = timm.get_pretrained_cfg(name)
    assert pretrained_config is not None
    return Backbone(name, blocks, family, pretrained, pretrained_config.mean, pretrained_config.std)


def _split_model(model: nn.Module) -> tuple[str, Iterator[tuple[int, nn.Module]]]:
    if isinstance(model, ResNet):
        return "resnet", _split_resnet(model)
    if isinstance(model, DenseNet):
        return "densenet", _split_densenet(model)
    if isinstance(model, EfficientNet | MobileNetV3):
        return "efficientnet", _split_efficientnet(model)
    return "other", iter([(1, _FeatureExtractor(model))])


def _split_resnet(model: ResNet) -> Iterator[tuple[int, nn.Module]]:
    yield 0, nn.Sequential(model.conv1, model.bn1, model.act1, model.maxpool)
    for stage in range(1, 5):
        for block in model.get_submodule(f"layer{stage}").children():
            yield stage, block


def _split_densenet(model: DenseNet) -> Iterator[tuple[int, nn.Module]]:
    """A transition belongs to the next stage, so that each stage ends with its dense block."""
    parts = dict(model.features.named_children())
    first = list(parts).index("denseblock1")
    yield 0, nn.Sequential(*list(parts.values())[:first])
    for stage in range(1, 4):
        yield stage, parts[f"denseblock{stage}"]
        yield stage + 1, parts[f"transition{stage}"]
    yield 4, nn.Sequential(parts["denseblock4"], parts["norm5"])


def _split_efficientnet(model: EfficientNet | MobileNetV3) -> Iterator[tuple[int, nn.Module]]:
    yield 0, nn.Sequential(model.conv_stem, model.bn1)
    for stage, blocks in enumerate(model.blocks, start=1):
        for block in blocks.children():
            yield stage, block
    # MobileNet's last convolution comes after its pooling, and belongs to its classifier.
    if isinstance(model, EfficientNet) and model.conv_head is not None:
        yield len(model.blocks) + 1, nn.Sequential(model.conv_head, model.bn2)


class _FeatureExtractor(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        maps: Tensor = self.model.forward_features(images)  # type: ignore[operator]
        return maps
