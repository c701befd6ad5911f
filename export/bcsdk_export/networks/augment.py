"""Random augmentation of training images."""

from typing import Annotated

import msgspec
import torch
from torch import Tensor
from torchvision.transforms import InterpolationMode, v2

from bcsdk.types import Probability
from bcsdk_export.common.config import ProperFraction

Degrees = Annotated[float, msgspec.Meta(ge=0, le=180)]


class Augmentation(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Each magnitude is the maximum in either direction. Each probability is per image."""

    flips: bool = True
    quarter_turns: bool = False
    rotation_degrees: Degrees = 0.0
    rotation_probability: Probability = msgspec.field(default=1.0, name="rotation_chance")
    shear_degrees: Degrees = 0.0
    shear_probability: Probability = msgspec.field(default=1.0, name="shear_chance")
    zoom: ProperFraction = 0.0
    brightness: Probability = 0.0
    contrast: Probability = 0.0
    saturation: Probability = 0.0
    hue: Annotated[float, msgspec.Meta(ge=0, le=0.5)] = 0.0
    color_probability: Probability = msgspec.field(default=1.0, name="colour_chance")
    blur_probability: Probability = msgspec.field(default=0.0, name="blur_chance")
    erase_probability: Probability = msgspec.field(default=0.0, name="erase_chance")
    background: Annotated[int, msgspec.Meta(ge=0, le=255)] = 0  # the fill value of a warp


def augment_images(pixels: Tensor, config: Augmentation) -> Tensor:
    """Augment each image of a uint8 (N, H, W, C) batch, using PyTorch's global generator."""
    transforms = _create_transforms(config)
    is_square = pixels.shape[1] == pixels.shape[2]
    augmented = []
    for image in pixels.permute(0, 3, 1, 2):
        if config.quarter_turns and is_square:
            image = image.rot90(int(torch.randint(4, ())), (1, 2))
        for probability, transform in transforms:
            if torch.rand(()) < probability:
                image = transform(image)
        augmented.append(image.permute(1, 2, 0))
    return torch.stack(augmented)


def _create_transforms(config: Augmentation) -> list[tuple[float, v2.Transform]]:
    def create_warp(degrees: float = 0.0, **magnitudes: object) -> v2.Transform:
        return v2.RandomAffine(
            degrees, interpolation=InterpolationMode.BILINEAR, fill=config.background, **magnitudes
        )

    jitter = (config.brightness, config.contrast, config.saturation, config.hue)
    transforms = [
        (config.flips, 0.5, v2.RandomHorizontalFlip(1)),
        (config.flips, 0.5, v2.RandomVerticalFlip(1)),
        (
            config.rotation_degrees,
            config.rotation_probability,
            create_warp(config.rotation_degrees),
        ),
        (config.shear_degrees, config.shear_probability, create_warp(shear=config.shear_degrees)),
        (config.zoom, 1.0, create_warp(scale=(1 - config.zoom, 1 + config.zoom))),
        (any(jitter), config.color_probability, v2.ColorJitter(*jitter)),
        (config.blur_probability, config.blur_probability, v2.GaussianBlur(3, (0.1, 2.0))),
        (
            config.erase_probability,
            config.erase_probability,
            v2.RandomErasing(1, (0.02, 0.2), value=config.background),
        ),
    ]
    return [
        (probability, transform) for is_enabled, probability, transform in transforms if is_enabled
    ]
