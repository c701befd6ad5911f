"""The device and the precision of training."""

from functools import cache

import torch

from bcsdk_export.networks.network import ImageClassifier


@cache
def get_training_device() -> torch.device:
    """Return the GPU if there is one, and otherwise the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@cache
def get_autocast_dtype() -> torch.dtype | None:
    """Return the 16-bit type that the training device supports natively, if any."""
    if get_training_device().type == "cuda":
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if has_bfloat16 else torch.float16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else None


def enable_autocast() -> torch.autocast:
    """Return a context that uses mixed precision where the device supports it."""
    dtype = get_autocast_dtype()
    return torch.autocast(get_training_device().type, dtype, enabled=dtype is not None)


def move_to_device(network: ImageClassifier) -> ImageClassifier:
    """Move `network` to the training device, in the channels-last layout of its input."""
    return network.to(get_training_device(), memory_format=torch.channels_last)  # type: ignore[call-overload,no-any-return]
