"""Random augmentation of a whole batch at once, with stain jitter for H&E tiles.

`augment.py` runs torchvision's transforms image by image, as the published systems do. For a small
network, that takes longer than the training step itself.
"""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from bcsdk.types import Probability, StrictStruct
from bcsdk_export.common.config import NonNegativeFloat, PositiveFraction, ProperFraction
from bcsdk_export.networks.augment import Degrees
from bcsdk_export.networks.loaders import AugmentingLoader

# The RGB optical densities of hematoxylin, eosin and DAB (Ruifrok and Johnston, 2001).
_STAIN_VECTORS = torch.tensor([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])
_STAIN_OFFSET_SCALE = 0.25  # the offset's range, in optical density, relative to the gain's


class BatchAugmentation(StrictStruct, frozen=True, kw_only=True):
    """Each magnitude is the maximum in either direction. Flips and quarter turns always apply."""

    crop: PositiveFraction = 1.0  # the side of a random crop, as a fraction of the image's
    crop_probability: Probability = 1.0  # per batch
    rotation_degrees: Degrees = 0.0
    zoom: ProperFraction = 0.0
    shift: ProperFraction = 0.0  # as a fraction of the side
    stain: NonNegativeFloat = 0.0  # the log of each stain's gain; color images only
    saturation: ProperFraction = 0.0
    gamma: NonNegativeFloat = 0.0  # the log of the exponent
    contrast: ProperFraction = 0.0
    brightness: ProperFraction = 0.0
    sharpness: Probability = 0.0  # 1 ranges from a 3x3 box blur to an unsharp mask


def create_batch_loader(
    images: NDArray[np.uint8], augmentation: BatchAugmentation
) -> AugmentingLoader[BatchAugmentation]:
    """Return a loader that applies `augment_batch` to square images."""
    return AugmentingLoader(images, augmentation, augment_batch)


def augment_batch(pixels: Tensor, config: BatchAugmentation) -> Tensor:
    """Augment a uint8 (N, H, W, C) batch of squares, using PyTorch's global generator."""
    images = _warp_images(pixels.permute(0, 3, 1, 2) / 255, config)

    def sample_uniform(magnitude: float) -> Tensor:
        return _sample_uniform(images, magnitude, 1, 1, 1)

    if config.sharpness:
        blurred = functional.avg_pool2d(images, 3, 1, 1, count_include_pad=False)
        images = torch.lerp(images, blurred, sample_uniform(config.sharpness))
    if images.shape[1] == 3:
        images = _jitter_stains(images.clamp(0, 1), config.stain)
        images = torch.lerp(images, images.mean(1, keepdim=True), sample_uniform(config.saturation))
    images = images.clamp(0, 1) ** sample_uniform(config.gamma).exp()
    mean = images.mean((1, 2, 3), keepdim=True)
    images = torch.lerp(images, mean, sample_uniform(config.contrast))
    images = images + sample_uniform(config.brightness)
    return (255 * images).round().clamp(0, 255).byte().permute(0, 2, 3, 1).contiguous()


def _sample_uniform(images: Tensor, magnitude: float, *shape: int) -> Tensor:
    """Return values in [-magnitude, magnitude], of `shape` for each image."""
    return magnitude * (2 * torch.rand(len(images), *shape, device=images.device) - 1)


def _warp_images(images: Tensor, config: BatchAugmentation) -> Tensor:
    """Apply all geometric transforms in one resampling. Borders are extended by reflection."""
    count, channel_count, side, _ = images.shape
    crop_side = round(config.crop * side) if torch.rand(()) < config.crop_probability else side
    turns = torch.randint(4, (count,), device=images.device)
    angle = turns * math.pi / 2 + _sample_uniform(images, math.radians(config.rotation_degrees))
    flip = 2 * torch.randint(2, (count,), device=images.device) - 1
    rotation = torch.stack([flip * angle.cos(), -angle.sin(), flip * angle.sin(), angle.cos()], 1)
    scale = crop_side / side * (1 + _sample_uniform(images, config.zoom, 1, 1))
    # The grid spans [-1, 1]. A crop's offset is an integer, so that it alone interpolates nothing.
    corner = torch.randint(side - crop_side + 1, (count, 2, 1), device=images.device)
    offset = (2 * corner + crop_side) / side - 1 + _sample_uniform(images, 2 * config.shift, 2, 1)
    matrices = torch.cat([scale * rotation.view(count, 2, 2), offset], 2)
    size = [count, channel_count, crop_side, crop_side]
    grid = functional.affine_grid(matrices, size, align_corners=False)
    return functional.grid_sample(images, grid, "bicubic", "reflection", align_corners=False)


def _jitter_stains(images: Tensor, magnitude: float) -> Tensor:
    """Scale and offset the concentration of each stain (Tellez et al., 2018)."""
    stains = _STAIN_VECTORS.to(images.device)
    gains = _sample_uniform(images, magnitude, 1, 3).exp()
    offsets = _sample_uniform(images, _STAIN_OFFSET_SCALE * magnitude, 1, 3)
    mixing = (_STAIN_VECTORS.inverse().to(images.device) * gains) @ stains
    densities = -images.clamp_min(1 / 255).log().flatten(2)
    densities = mixing.mT @ densities + (offsets @ stains).mT
    return (-densities).exp().view(images.shape)
