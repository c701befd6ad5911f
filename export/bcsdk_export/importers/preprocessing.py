"""Convert the spec's [image] table to a bundle's image input and preprocessing stages."""

from typing import Any

from msgspec.structs import fields

from bcsdk.bundle.input_spec import ImageInput
from bcsdk.stages import (
    BreastCrop,
    Clahe,
    Gaussian,
    Macenko,
    Median,
    Morphology,
    PillowResize,
    Resize,
    Stage,
    Stretch,
    TissueMask,
)
from bcsdk.types import Array
from bcsdk_export import synthetic
from bcsdk_export.importers.spec import (
    ImageSection,
    PreprocessingSection,
    SpecError,
    convert_section,
)

_COMMON_STAGES: dict[str, type[Stage]] = {
    "gaussian": Gaussian,
    "median": Median,
    "morphology": Morphology,
    "stretch": Stretch,
}
_COLOR_STAGES: dict[str, type[Stage]] = _COMMON_STAGES | {
    "tissue_mask": TissueMask,
    "macenko": Macenko,
}
_GRAYSCALE_STAGES: dict[str, type[Stage]] = _COMMON_STAGES | {"breast": BreastCrop, "clahe": Clahe}
_SYNTHETIC_IMAGE_SIZES = ((350, 230), (224, 224), (256, 320), (300, 300))  # (width, height)


def create_image_input(section: ImageSection, channels: str | None) -> ImageInput:
    """Validate `subject` and `framing` for a member whose `image.channels` is `channels`."""
    if section.subject is None:
        raise SpecError("image.subject")
    is_mammogram = section.subject == "mammogram"
    if is_mammogram and section.framing is None:
        raise SpecError("image.framing")
    if section.framing and not is_mammogram:
        raise SpecError("image.framing", "applies only to mammograms", "remove the key")
    if is_mammogram and channels != "grey":
        raise SpecError(
            "image.channels",
            f"is {channels}, but mammograms are grayscale",
            'write channels = "grey", which is repeated if the model takes three channels',
        )
    if is_mammogram and section.mpp:
        raise SpecError("image.mpp", "applies only to slides", "remove the key")
    if section.tile_size and not section.mpp:
        raise SpecError("image.mpp")
    return ImageInput(
        subject=section.subject,
        color=channels != "grey",
        framing=section.framing,
        mpp=section.mpp,
        tile_size=section.tile_size,
    )


def generate_images(image_input: ImageInput) -> list[Array]:
    """Return synthetic images of several sizes that `image_input` accepts."""
    generate_grayscale = (
        synthetic.generate_breast if image_input.framing == "whole" else synthetic.generate_lesion
    )
    generate = synthetic.stained_tissue if image_input.color else generate_grayscale
    return [generate(*size, seed) for seed, size in enumerate(_SYNTHETIC_IMAGE_SIZES)]


def create_preprocessing_stages(
    section: PreprocessingSection, height: int, width: int, member_name: str
) -> list[Stage]:
    """Return the stages from the graph value `image` to the network's input pixels."""
    stages: list[Stage] = []
    pixels = "image"
    mask = None
    stage_types = _GRAYSCALE_STAGES if section.channels == "grey" else _COLOR_STAGES
    for index, step in enumerate(section.steps or ()):
        key = f"image.steps[{index}]"
        if (kind := str(step.get("kind", "missing"))) not in stage_types:
            raise SpecError(
                f"{key}.kind",
                f"is {kind}",
                f"for {section.channels} images, use one of {', '.join(stage_types)}",
            )
        edges = {"inputs": [pixels], "outputs": [pixels := f"{member_name}.{index}"]}
        if kind == "tissue_mask":
            edges["outputs"].append(mask := f"{pixels}.mask")
        if kind == "macenko":
            if mask is None:
                raise SpecError(key, "requires a mask", 'add {kind = "tissue_mask"} before it')
            edges["inputs"].append(mask)
        names = [
            field.encode_name for field in fields(stage_types[kind]) if field.name not in edges
        ]
        remedy = f"{kind} takes {', '.join(names) or 'no other key'}"
        stages.append(convert_section(step | edges, stage_types[kind], key, remedy))
    if section.resize is None:
        raise SpecError("image.resize")
    library, _, method = section.resize.rpartition("_")
    if section.shorter_side and (not library or section.shorter_side < max(height, width)):
        raise SpecError(
            "image.shorter",
            f"is {section.shorter_side}",
            f"use at least {max(height, width)}, with one of the pillow methods",
        )
    values: dict[str, Any] = {
        "inputs": [pixels],
        "outputs": [f"{member_name}.pixels"],
        "width": width,
        "height": height,
        "method": method,
        **({"shorter": section.shorter_side} if library else {}),
    }
    return [*stages, convert_section(values, PillowResize if library else Resize, "image.size")]
