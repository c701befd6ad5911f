"""Read what a network's authors recorded about its classes and its preprocessing.

The sources are the ONNX file's metadata, and the Hugging Face or timm files beside it.
"""

import ast
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import fields, replace

from bcsdk.errors import UsageError
from bcsdk_export.common.config import ConfigError, convert_config
from bcsdk_export.importers.spec import PreprocessingSection, SpecError

# ONNX's Image.BitmapPixelFormat and Image.NominalPixelRange, which are case-insensitive.
_ONNX_CHANNELS = {"gray8": "grey", "rgb8": "rgb", "bgr8": "bgr"}
_ONNX_RANGES = {
    "nominalrange_0_255": (0, 255),
    "normalized_0_1": (0, 1),
    "normalized_1_1": (-1, 1),
    "nominalrange_16_235": (16, 235),
}
_PILLOW_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # by number
_MIN_CONVNEXT_UNCROPPED_SIDE = 384
_SQUARE_RESIZE_PROCESSORS = ("beit", "deit")  # for the others, an integer size is the shorter side
_NORMALIZATION_TOLERANCE = 5e-3  # of a normalized pixel, for a mean or std with fewer digits
_PARSE_ERRORS = (
    ArithmeticError,
    AttributeError,
    ConfigError,
    LookupError,
    RecursionError,
    TypeError,
    ValueError,
)


@dataclass
class _RecordedPreprocessing:
    """The `image` keys that one source implies, by their TOML names."""

    origin: str
    keys: dict[str, Any] = field(default_factory=dict)
    unsupported_resize: str | None = None  # describes a resize that no stage reproduces

    def set_resize(self, method: str | None, shorter_side: int | None) -> None:
        """Record a Pillow filter, if known, and the shorter side before any center crop."""
        self.keys["shorter"] = shorter_side
        if method in ("bilinear", "bicubic"):
            self.keys["resize"] = f"pillow_{method}"
        elif method:
            self.unsupported_resize = f"{method} interpolation"


def read_class_names(model_path: str, metadata: Mapping[str, str]) -> tuple[str, ...]:
    """Return the class names in output order, or () if no source has them."""
    config = _read_json(model_path, "config.json")
    names = config.get("id2label") or config.get("label_names")
    try:
        names = names or ast.literal_eval(metadata.get("names", "[]"))  # as Ultralytics writes it
        if isinstance(names, dict):
            names = [names[key] for key in sorted(names, key=int)]
    except SyntaxError, TypeError, ValueError:
        return ()
    return tuple(map(str, names)) if isinstance(names, list) else ()


def apply_recorded_preprocessing(
    section: PreprocessingSection,
    model_path: str,
    metadata: Mapping[str, str],
    size: tuple[int, ...] | None,
    takes_uint8: bool,
    is_mammogram: bool,
) -> tuple[PreprocessingSection, list[str]]:
    """Fill the omitted keys of `section` from the model's config. Return it, and notes.

    `size` is the input's height and width, if the graph or the spec fixes them.

    Raises:
        SpecError: A key contradicts the config.
    """
    notes = []
    for source in _iter_sources(model_path, metadata, size):
        try:
            keys = {key: value for key, value in source.keys.items() if value is not None}
            recorded = convert_config(keys, PreprocessingSection, "image")
        except ConfigError as error:
            raise UsageError(f"{source.origin} is not valid: {error}") from None
        attributes = {item.encode_name: item.name for item in fields(PreprocessingSection)}
        compared = {"channels", "size", "resize", "shorter"} & source.keys.keys()
        if source.unsupported_resize:
            problem = f"{source.unsupported_resize}, which bcsdk does not reproduce"
            if section.resize is None:
                raise SpecError("image.resize", f"is missing, and {source.origin} has {problem}")
            notes.append(f"is resized as the spec says, although {source.origin} has {problem}")
            compared -= {"resize", "shorter"}
        if recorded.channels and (is_mammogram or section.channels == "grey"):
            # A grayscale image fills the three channels of a color model equally.
            section = replace(section, channels=section.channels or "grey")
            compared -= {"channels"}
        for key in sorted(compared):
            expected = getattr(recorded, attributes[key])
            if (actual := getattr(section, attributes[key])) not in (None, expected):
                raise _create_conflict_error(key, actual, source.origin, expected)
            section = replace(section, **{attributes[key]: expected})
        if recorded.range and not takes_uint8:
            section = _merge_normalization(section, recorded, source.origin)
        notes.append(f"is preprocessed as {source.origin} specifies")
    return section, notes


def _merge_normalization(
    section: PreprocessingSection, recorded: PreprocessingSection, origin: str
) -> PreprocessingSection:
    """Compare `range`, `mean` and `std` by their effect: [-1, 1] is also a mean and std of 0.5."""
    keys = ("range", "mean", "std")
    filled = replace(
        section, **{key: getattr(section, key) or getattr(recorded, key) for key in keys}
    )
    for candidate in (filled, section):
        if _has_equal_normalization(candidate, recorded):
            return candidate
    key = next(
        (
            key
            for key in keys
            if not _has_equal_normalization(
                replace(recorded, **{key: getattr(filled, key)}), recorded
            )
        ),
        "mean",
    )
    raise _create_conflict_error(key, getattr(section, key), origin, getattr(recorded, key))


def _has_equal_normalization(first: PreprocessingSection, second: PreprocessingSection) -> bool:
    try:
        outputs = [
            (np.reshape(section.range or np.nan, (-1, 1)) - (section.mean or 0))
            / (section.std or 1)
            for section in (first, second)
        ]
        return bool(np.allclose(outputs[0], outputs[1], atol=_NORMALIZATION_TOLERANCE, rtol=1e-3))
    except ValueError:  # the channel counts differ
        return False


def _create_conflict_error(key: str, actual: Any, origin: str, expected: Any) -> SpecError:
    return SpecError(
        f"image.{key}",
        f"is {json.dumps(actual)}, but {origin} has {json.dumps(expected) if expected else 'none'}",
        "remove the key, or correct that source if it does not describe this model's training",
    )


def _iter_sources(
    model_path: str, metadata: Mapping[str, str], size: tuple[int, ...] | None
) -> Iterator[_RecordedPreprocessing]:
    """Yield what the file's own metadata records, and what the files beside it do."""
    values = {key.casefold(): value.casefold() for key, value in metadata.items()}
    keys = {
        "channels": _ONNX_CHANNELS.get(values.get("image.bitmappixelformat", "")),
        "range": _ONNX_RANGES.get(values.get("image.nominalpixelrange", "")),
    }
    if keys := {key: value for key, value in keys.items() if value}:
        yield _RecordedPreprocessing("the ONNX metadata", keys)
    processor = _read_json(model_path, "preprocessor_config.json")
    timm_config = _read_json(model_path, "config.json").get("pretrained_cfg", {})
    if not (processor or timm_config):
        return
    source = _RecordedPreprocessing("preprocessor_config.json" if processor else "config.json")
    try:
        if processor and "data_config" not in processor:
            _parse_processor_config(processor, source)
        else:
            _parse_timm_config(processor.get("data_config", timm_config), size, source)
    except _PARSE_ERRORS as error:
        raise UsageError(f"{source.origin} is not valid: {error!r}") from None
    yield source


def _parse_timm_config(
    config: dict[str, Any], size: tuple[int, ...] | None, source: _RecordedPreprocessing
) -> None:
    """Follow `timm.data.create_transform` for evaluation."""
    channel_count, *training_size = config["input_size"]
    height, width = size or training_size
    crop_fraction = config.get("crop_pct") or 0.875
    if [height, width] != training_size and [height, width] == config.get("test_input_size", [])[
        1:
    ]:
        crop_fraction = config.get("test_crop_pct") or crop_fraction
    source.keys = {
        "channels": "grey" if channel_count == 1 else "rgb",
        "size": (height, width),
        "range": (0, 1),
        "mean": config["mean"],
        "std": config["std"],
    }
    crop_mode = config.get("crop_mode", "center")
    if crop_mode == "center" and height == width:
        source.set_resize(config.get("interpolation"), math.floor(height / crop_fraction))
    elif crop_mode == "squash" and crop_fraction == 1:
        source.set_resize(config.get("interpolation"), None)
    else:
        source.unsupported_resize = f"crop_mode={crop_mode} at {height}x{width}"


def _parse_processor_config(config: dict[str, Any], source: _RecordedPreprocessing) -> None:
    """Follow the image processors of Hugging Face Transformers."""
    processor = config.get("image_processor_type") or config.get("feature_extractor_type") or ""
    processor = processor.casefold()
    white = 255 * config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 255
    offset = 1 if config.get("rescale_offset") else 0
    is_flipped = config.get("do_flip_channel_order", config.get("do_flip_channels"))
    source.keys = {
        "channels": "bgr" if is_flipped else "rgb",
        "range": (-offset, round(white, 6) - offset),
    }
    if config.get("do_normalize", True) and "image_mean" in config:
        # EfficientNet's `include_top` divides by the standard deviation a second time.
        std = np.atleast_1d(config["image_std"]) ** (2 if config.get("include_top") else 1)
        source.keys |= {"mean": np.atleast_1d(config["image_mean"]).tolist(), "std": std.tolist()}
        if len(std) == 1:
            del source.keys["channels"]
    if not config.get("do_resize", True) or not (size := config.get("size")):
        return
    method = _PILLOW_FILTERS[config["resample"]] if "resample" in config else None
    crop = config.get("crop_size") if config.get("do_center_crop") else None
    crop_size = crop and ((crop, crop) if isinstance(crop, int) else _get_size(crop))
    if isinstance(size, int):
        is_square = processor.startswith(_SQUARE_RESIZE_PROCESSORS) or not (
            crop or config.get("crop_pct")
        )
        size = {"height": size, "width": size} if is_square else {"shortest_edge": size}
    side = size.get("shortest_edge")
    if "height" in size and crop_size in (None, _get_size(size)):
        source.keys["size"] = _get_size(size)
        source.set_resize(method, None)
    elif side and (crop_fraction := config.get("crop_pct")):
        source.keys["size"] = crop_size or (side, side)
        is_cropped = crop_size or side < _MIN_CONVNEXT_UNCROPPED_SIDE
        source.set_resize(method, int(side / crop_fraction) if is_cropped else None)
    elif side and crop_size and side >= max(crop_size):
        source.keys["size"] = crop_size
        source.set_resize(method, side * 256 // 224 if processor.startswith("levit") else side)
    else:
        source.unsupported_resize = f"size={size} and crop_size={crop}"


def _get_size(size: dict[str, int]) -> tuple[int, int]:
    return size["height"], size["width"]


def _read_json(model_path: str, name: str) -> dict[str, Any]:
    """Read the file `name` beside the model, or above its onnx/ directory. Return {} if absent."""
    directory = Path(model_path).absolute().parent
    path = directory / name
    if not path.is_file() and directory.name == "onnx":
        path = directory.parent / name
    if not path.is_file():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except (RecursionError, ValueError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}") from None
    return content if isinstance(content, dict) else {}
