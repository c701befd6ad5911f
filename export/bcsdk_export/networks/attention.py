"""Attention modules, and their positions in each backbone family.

Every gate is twice a sigmoid whose last layer is initialized to zero. A new module is therefore
exactly the identity, which preserves the pretrained features.
"""

import math

import msgspec
import torch
from timm.models._efficientnet_blocks import SqueezeExcite
from torch import Tensor, nn
from torch.nn import functional

from bcsdk.errors import UsageError
from bcsdk_export.networks.backbones import Backbone, Block

_WINDOWS = (1, 3, 5)
_REDUCTION = 16
_MORPHOLOGY_CHANNELS = 4
_LAST_DEPTH = 4

# By family: the stages that get MSCA, and the stages that get SMA.
_POSITIONS = {
    "resnet": ((2, 3), (1, 4)),
    "densenet": ((2, 3), (1, 4)),
    "efficientnet": ((3, 5), (2, 6)),
}


class AttentionConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The `[attention]` table: the modules to add to a backbone."""

    msca: bool = True
    sma: bool = True
    hda: bool = True
    # Generic baselines for the three above. Each is added at all of their positions.
    se: bool = False
    cbam: bool = False


class Attention(nn.Module):
    """A module added to a backbone. It is trained while the backbone's weights are frozen."""


def _zero_parameters(layer: nn.Conv2d) -> nn.Conv2d:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def _pool_globally(maps: Tensor) -> Tensor:
    return maps.mean((2, 3), keepdim=True)


def _pool_channels(maps: Tensor) -> list[Tensor]:
    return [maps.mean(1, keepdim=True), maps.amax(1, keepdim=True)]


class _Bottleneck(nn.Module):
    """Maps statistics to (0, 1) per channel. 1x1 convolutions keep the engines' layout."""

    def __init__(self, input_channels: int, channels: int, reduction: int) -> None:
        super().__init__()
        hidden = max(input_channels // reduction, 1)
        self.squeeze = nn.Conv2d(input_channels, hidden, 1)
        self.activation: nn.Module = nn.ReLU()
        self.excite = _zero_parameters(nn.Conv2d(hidden, channels, 1))

    def compute_logits(self, statistics: Tensor) -> Tensor:
        logits: Tensor = self.excite(self.activation(self.squeeze(statistics)))
        return logits

    def forward(self, statistics: Tensor) -> Tensor:
        return torch.sigmoid(self.compute_logits(statistics))


class SE(Attention):
    """Squeeze and excitation."""

    def __init__(self, channels: int, reduction: int = _REDUCTION) -> None:
        super().__init__()
        self.gate = _Bottleneck(channels, channels, reduction)

    def forward(self, maps: Tensor) -> Tensor:
        gate: Tensor = self.gate(_pool_globally(maps))
        return maps * (2 * gate)


class CBAM(Attention):
    """The convolutional block attention module: a channel gate, then a spatial one."""

    def __init__(self, channels: int, reduction: int = _REDUCTION) -> None:
        super().__init__()
        self.channel = _Bottleneck(channels, channels, reduction)
        self.spatial = _zero_parameters(nn.Conv2d(2, 1, 7, padding=3))

    def forward(self, maps: Tensor) -> Tensor:
        mean_logits = self.channel.compute_logits(_pool_globally(maps))
        max_logits = self.channel.compute_logits(maps.amax((2, 3), keepdim=True))
        maps = maps * (2 * torch.sigmoid(mean_logits + max_logits))
        return maps * (2 * torch.sigmoid(self.spatial(torch.cat(_pool_channels(maps), 1))))


class MSCA(Attention):
    """Multi-scale channel attention: a gate from the means of max-pooled maps."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.gate = _Bottleneck(len(_WINDOWS) * channels, channels, _REDUCTION)
        self.is_gate_doubled = True

    @classmethod
    @torch.no_grad()
    def from_se_block(cls, block: nn.Module) -> MSCA:
        """Return an MSCA that initially computes the same function as a pretrained SE block."""
        assert isinstance(block, SqueezeExcite)
        reduce = block.conv_reduce
        hidden, channels = reduce.weight.shape[:2]
        module = cls(channels)
        module.is_gate_doubled = False
        gate = module.gate
        gate.activation = block.act1
        gate.squeeze.weight[:hidden] = functional.pad(
            reduce.weight, (0, 0, 0, 0, 0, gate.squeeze.in_channels - channels)
        )
        gate.squeeze.get_parameter("bias")[:hidden] = reduce.get_parameter("bias")
        gate.excite.weight[:, :hidden] = block.conv_expand.weight
        gate.excite.get_parameter("bias").copy_(block.conv_expand.get_parameter("bias"))
        return module

    def forward(self, maps: Tensor) -> Tensor:
        # Windows do not overlap, so each scale reads the feature map once.
        statistics = [_pool_globally(maps)]
        for window in _WINDOWS[1:]:
            window = min(window, *maps.shape[2:])
            statistics.append(_pool_globally(functional.max_pool2d(maps, window, ceil_mode=True)))
        gate: Tensor = self.gate(torch.cat(statistics, 1))
        return maps * (2 * gate if self.is_gate_doubled else gate)


class SMA(Attention):
    """Spatial-morphological attention: a gate from a learned morphological gradient."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.reduce = nn.Conv2d(channels, _MORPHOLOGY_CHANNELS, 1)
        self.element = nn.Parameter(torch.zeros(_MORPHOLOGY_CHANNELS, 9, 1, 1))
        self.gate = _zero_parameters(nn.Conv2d(_MORPHOLOGY_CHANNELS + 2, 1, 7, padding=3))

    def compute_gradient(self, maps: Tensor) -> Tensor:
        """Return dilation minus erosion by each channel's 3x3 element, with edge padding."""
        height, width = maps.shape[2:]
        padded = functional.pad(maps, (1, 1, 1, 1), mode="replicate")
        shifts = [padded[..., y : y + height, x : x + width] for y in range(3) for x in range(3)]
        neighbors = torch.stack(shifts, 2)
        return (neighbors + self.element).amax(2) - (neighbors - self.element).amin(2)

    def forward(self, maps: Tensor) -> Tensor:
        reduced = self.reduce(maps)
        gate_input = torch.cat([self.compute_gradient(reduced), *_pool_channels(reduced)], 1)
        return maps * (2 * torch.sigmoid(self.gate(gate_input)))


class HDA(Attention):
    """Hierarchical dual attention: channel and spatial gates, blended by depth."""

    def __init__(self, channels: int, depth: int = _LAST_DEPTH) -> None:
        super().__init__()
        self.depth = depth
        self.channel = _Bottleneck(channels, channels, _REDUCTION)
        self.spatial = _zero_parameters(nn.Conv2d(2, 1, 7, padding=3))
        # The channel gate's initial weight is 0.2 at depth 1 and 0.8 at depth 4.
        slope = 2 * math.log(4) / (_LAST_DEPTH - 1)
        self.slope = nn.Parameter(torch.tensor(slope))
        self.offset = nn.Parameter(torch.tensor(-math.log(4) - slope))

    def forward(self, maps: Tensor) -> Tensor:
        weight = torch.sigmoid(self.slope * self.depth + self.offset)
        channel: Tensor = self.channel(_pool_globally(maps))
        spatial = torch.sigmoid(self.spatial(torch.cat(_pool_channels(maps), 1)))
        # Centered on 0.5, so that the initial blend is exactly 1 in any precision.
        return maps * ((2 * weight) * (channel - 0.5) + ((2 - 2 * weight) * (spatial - 0.5) + 1))


def add_attention(backbone: Backbone, modules: AttentionConfig) -> list[nn.Module]:
    """Insert `modules` into `backbone`, and return those that follow its last block."""
    if backbone.family not in _POSITIONS and (modules.msca or modules.sma):
        raise UsageError(
            f"MSCA and SMA support only {', '.join(_POSITIONS)} backbones; got {backbone.name}. "
            "Choose another backbone, or set attention.msca and attention.sma to false"
        )
    channel_stages, spatial_stages = _POSITIONS.get(backbone.family, ((), ()))
    last = backbone.blocks[-1]
    neck: list[nn.Module] = []

    def append_to_stage(stage: int, module_type: type[MSCA | SMA | SE | CBAM]) -> None:
        block = backbone.blocks[backbone.get_last_block_index(stage)]
        if block is last:
            neck.append(module_type(block.channels))
        else:
            block.module = nn.Sequential(block.module, module_type(block.channels))

    for stage in channel_stages if modules.msca else ():
        gated = [block for block in backbone.blocks if block.stage == stage and _has_se(block)]
        for block in gated:
            block.module.se = MSCA.from_se_block(block.module.get_submodule("se"))
        if not gated:
            append_to_stage(stage, MSCA)
    for stage in spatial_stages if modules.sma else ():
        append_to_stage(stage, SMA)
    if modules.hda:
        neck.append(HDA(last.channels))
    for is_enabled, module_type in ((modules.se, SE), (modules.cbam, CBAM)):
        for stage in sorted({*channel_stages, *spatial_stages, last.stage}) if is_enabled else ():
            append_to_stage(stage, module_type)
    return neck


def _has_se(block: Block) -> bool:
    """Return whether `block` has an SE block that can initialize an MSCA."""
    se = getattr(block.module, "se", None)
    return (
        isinstance(se, SqueezeExcite)
        and isinstance(se.gate, nn.Sigmoid)
        and se.conv_reduce.out_channels * _REDUCTION <= len(_WINDOWS) * se.conv_reduce.in_channels
    )
