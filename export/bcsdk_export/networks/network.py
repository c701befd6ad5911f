"""The structure of every network: pixels -> frozen trunk -> trainable tail -> probabilities."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from bcsdk_export.networks.attention import Attention
from bcsdk_export.networks.backbones import Backbone


class Activations(NamedTuple):
    """The output of the trunk, and the input of the tail."""

    maps: Tensor
    tapped: Tensor  # (N, D) channel means of the tapped stages so far; D may be 0


class Head(nn.Module):
    """Batch norm, dropout and a linear layer. For two classes it has one output, the log odds."""

    def __init__(self, width: int, class_count: int, dropout: float, norm: bool) -> None:
        super().__init__()
        self.norm = nn.BatchNorm1d(width) if norm else nn.Identity()
        self.dropout = nn.Dropout(dropout)
        self.linear = nn.Linear(width, 1 if class_count == 2 else class_count)
        self.has_frozen_statistics = False

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.norm.train(mode and not self.has_frozen_statistics)
        return self

    def forward(self, features: Tensor) -> Tensor:
        # Standardizing in half precision would lose the small differences that it amplifies.
        with torch.autocast(features.device.type, enabled=False):
            logits: Tensor = self.linear(self.dropout(self.norm(features.float())))
        return functional.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits


class ImageClassifier(nn.Module):
    """A backbone, a `neck` of modules after it, average pooling and a head.

    It takes uint8 pixels (N, H, W, C), C being 1 or 3. The last `trainable` blocks of the backbone
    (all of them for None), the neck and the head are the tail; the rest is the trunk, which never
    changes. The pooled outputs of the stages in `taps` are concatenated with the last stage's.
    With `update_statistics`, training also updates the batch norm statistics of a pretrained tail.
    """

    mean: Tensor
    scale: Tensor

    def __init__(
        self,
        backbone: Backbone,
        class_count: int,
        *,
        trainable: int | None = None,
        neck: Sequence[nn.Module] = (),
        taps: Sequence[int] = (),
        dropout: float = 0.0,
        norm: bool = False,
        update_statistics: bool = False,
    ) -> None:
        super().__init__()
        block_count = len(backbone.blocks)
        self.name = backbone.name
        self.class_count = class_count
        self.channels = backbone.blocks[-1].channels  # the last stage's part of the features
        self.updates_statistics = update_statistics or not backbone.pretrained
        self.frozen_block_count = 0 if trainable is None else max(block_count - trainable, 0)
        self.taps = sorted(
            {backbone.get_last_block_index(stage) for stage in taps} - {block_count - 1}
        )
        self.blocks = nn.ModuleList(block.module for block in backbone.blocks)
        self.neck = nn.Sequential(*neck)
        width = sum(backbone.blocks[index].channels for index in [*self.taps, -1])
        self.head = Head(width, class_count, dropout, norm)
        self.register_buffer("mean", 255 * torch.tensor(backbone.mean).view(-1, 1, 1))
        self.register_buffer("scale", 1 / (255 * torch.tensor(backbone.std).view(-1, 1, 1)))
        for block in self.blocks[: self.frozen_block_count]:
            block.requires_grad_(False)
        self.eval()

    def train(self, mode: bool = True) -> Self:
        """By default pretrained blocks stay in eval mode: small batches corrupt statistics."""
        super().train(mode)
        for block in self.blocks[: self.frozen_block_count if self.updates_statistics else None]:
            block.eval()
        return self

    def run_trunk(self, pixels: Tensor) -> Activations:
        """Normalize `pixels` and run the frozen blocks."""
        # A grayscale image becomes three channels by broadcasting.
        images = (pixels.permute(0, 3, 1, 2).float() - self.mean) * self.scale
        return Activations(*self._run_blocks(range(self.frozen_block_count), images, []))

    def run_tail(self, activations: Activations) -> tuple[Tensor, Tensor]:
        """Return logits (N, classes) and pooled features (N, D)."""
        maps, tapped = activations
        indices = range(self.frozen_block_count, len(self.blocks))
        maps, tapped = self._run_blocks(indices, maps, [tapped] if tapped.shape[1] else [])
        features = _pool_features(self.neck(maps))
        if self.taps:
            features = torch.cat([tapped, features], 1)
        return self.head(features), features

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Return probabilities (N, classes) and pooled features (N, D)."""
        logits, features = self.run_tail(self.run_trunk(pixels))
        return logits.softmax(1), features

    def _run_blocks(
        self, indices: range, maps: Tensor, tapped: list[Tensor]
    ) -> tuple[Tensor, Tensor]:
        for index in indices:
            maps = self.blocks[index](maps)
            if index in self.taps:
                tapped.append(_pool_features(maps))
        return maps, torch.cat(tapped, 1) if tapped else maps.new_zeros(maps.shape[0], 0)

    def copy_tail_state(self) -> dict[str, Tensor]:
        """Return a copy of all state that training can change."""
        trunk = tuple(f"blocks.{index}." for index in range(self.frozen_block_count))
        return {
            name: value.to("cpu", copy=True)
            for name, value in self.state_dict().items()
            if not name.startswith(trunk)
        }

    def load_tail_state(self, state: dict[str, Tensor]) -> None:
        """Restore a result of `copy_tail_state`."""
        self.load_state_dict(state, strict=False)

    def get_parameter_groups(self) -> tuple[list[nn.Parameter], ...]:
        """Return the tail's parameters: the backbone's two halves, then the added modules."""
        added = {
            parameter
            for module in self.modules()
            if isinstance(module, Attention | Head)
            for parameter in module.parameters()
        }
        early: list[nn.Parameter] = []
        late: list[nn.Parameter] = []
        new: list[nn.Parameter] = []
        for index in range(self.frozen_block_count, len(self.blocks)):
            half = early if 2 * index < len(self.blocks) else late
            for parameter in self.blocks[index].parameters():
                (new if parameter in added else half).append(parameter)
        return early, late, [*new, *self.neck.parameters(), *self.head.parameters()]


def _pool_features(maps: Tensor) -> Tensor:
    # With keepdim the engines see a global pool, and stay in their blocked layout.
    return maps.float().mean((2, 3), keepdim=True).flatten(1)
