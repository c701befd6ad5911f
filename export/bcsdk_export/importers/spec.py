"""The TOML spec of `bcsdk export`, which supplies what a model's own file does not specify."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, field
from msgspec.structs import asdict, replace

from bcsdk.bundle.input_spec import Mpp, TileSize
from bcsdk.errors import UsageError
from bcsdk.stages.base import Side
from bcsdk.types import StrictStruct
from bcsdk_export.common.config import ConfigError, OpenUnitInterval, convert_config

type Text = Annotated[str, Meta(min_length=1, max_length=1000, pattern=r"\A[^\x00]*\Z")]
type Identifier = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9][A-Za-z0-9_-]{0,63}\Z")]
type TextList = Annotated[tuple[Text, ...], Meta(min_length=1)]
type FiniteFloat = Annotated[float, Meta(ge=-1e30, le=1e30)]
type StandardDeviation = Annotated[float, Meta(ge=1e-30, le=1e30)]

# The default remedy in an error message, by TOML key.
REMEDIES = {
    "name": "use up to 64 letters, digits, - and _",
    "version": 'use a string, such as version = "2"',
    **dict.fromkeys(("intended_use", "training_data"), "write a sentence for the model card"),
    "file": "specify the model's path, relative to the spec",
    "classes": "list them in the order of the model's outputs, as in "
    'classes = ["benign", "malignant"]',
    "malignant": 'list the classes that count as malignant, as in malignant = ["carcinoma"]',
    "output": 'write output = "logits" if the model ends before its softmax or sigmoid, and '
    'output = "probabilities" if after',
    "output_name": "name the graph output that holds the class scores",
    "image": "add an [image] table that describes the preprocessing used in training",
    "subject": 'under [image], write subject = "histology", "mammogram" or "any"',
    "framing": 'for mammograms, write framing = "crop" if the model takes lesion crops, or "whole"',
    "mpp": "under [image], write the micrometers per pixel of the training tiles, as in mpp = 0.5",
    "tile_size": "under [image], write the side of the training tiles in pixels, before any "
    "resize, as in tile_size = 350",
    "channels": 'write channels = "rgb" (Pillow, torchvision), "bgr" (OpenCV) or "grey"',
    "layout": 'write layout = "nchw" (PyTorch) or "nhwc" (Keras)',
    "size": "specify the model's input as size = [height, width], each from 1 to 4096",
    "resize": 'write resize = "pillow_bilinear" (torchvision), "pillow_bicubic" (Pillow, timm), '
    '"bilinear" (OpenCV, TensorFlow) or "area"',
    "shorter": "specify the length of the shorter side before the center crop, as in shorter = 256",
    "range": "specify the values of black and white before mean and std apply: range = [0, 1] "
    "after torchvision's ToTensor, or [0, 255], or [-1, 1]",
    "mean": "list the value to subtract from each channel or column",
    "std": "list the positive divisor of each channel or column",
    "steps": 'list the stages that precede resizing, as in steps = [{kind = "clahe"}]',
    "table": "add a [table] table that lists the columns",
    "columns": 'under [table], list the model\'s inputs in order, as in columns = ["age", "size"], '
    'or write columns = "wdbc"',
    "categorical": "under [table], list the columns that had pandas' category dtype, as in "
    'categorical = ["grade"]',
    "missing": "under [table], write the number that meant a missing value in training, as in "
    "missing = -999; use 0 for a sparse matrix, and nan for none",
    "blanks": "write blanks = true to allow missing values",
    "thresholds": "add a [thresholds] table with standard, screening or confirming",
    **dict.fromkeys(("standard", "screening", "confirming"), "use a number between 0 and 1"),
    "members": "add a [[members]] table with the file of each model",
    "fusion": "add a table for each rule, the default first, as in [fusion.product]",
}


class PreprocessingSection(StrictStruct, frozen=True, kw_only=True):
    """A member's `image` table. None is an omitted key; the graph determines which are required."""

    steps: tuple[dict[str, Any], ...] | None = None
    size: tuple[Side, Side] | None = None
    resize: Literal["pillow_bilinear", "pillow_bicubic", "bilinear", "area"] | None = None
    shorter_side: Side | None = field(default=None, name="shorter")
    channels: Literal["rgb", "bgr", "grey"] | None = None
    layout: Literal["nchw", "nhwc"] | None = None
    range: tuple[FiniteFloat, FiniteFloat] | None = None
    mean: tuple[FiniteFloat, ...] | None = None
    std: tuple[StandardDeviation, ...] | None = None


class ImageSection(PreprocessingSection, frozen=True, kw_only=True):
    """The top-level [image] table."""

    subject: Literal["histology", "mammogram", "any"] | None = None
    framing: Literal["crop", "whole"] | None = None
    mpp: Mpp | None = None
    tile_size: TileSize | None = None


class ColumnsSection(StrictStruct, frozen=True, kw_only=True):
    """A member's `table` table."""

    columns: TextList | Literal["wdbc"] | None = None
    categorical: TextList | None = None
    missing: float | None = None
    mean: tuple[FiniteFloat, ...] | None = None
    std: tuple[StandardDeviation, ...] | None = None


class TableSection(ColumnsSection, frozen=True, kw_only=True):
    """The top-level [table] table."""

    allow_missing: bool = field(default=False, name="blanks")


class ThresholdsSection(StrictStruct, frozen=True, kw_only=True):
    """The decision threshold of each operating point."""

    standard: OpenUnitInterval = 0.5
    screening: OpenUnitInterval | None = None
    confirming: OpenUnitInterval | None = None


class OutputKeys(StrictStruct, frozen=True, kw_only=True):
    """The keys that describe a model's output, at the top level or in a member."""

    classes: Annotated[tuple[Text, ...], Meta(min_length=2)] | None = None
    output: Literal["logits", "probabilities"] | None = None
    output_name: Text | None = None


class MemberSection(OutputKeys, frozen=True, kw_only=True):
    """One [[members]] table. Omitted keys are inherited from the top level."""

    file: Text
    name: Identifier | None = None
    image: PreprocessingSection = PreprocessingSection()
    table: ColumnsSection = ColumnsSection()


class ExportSpec(OutputKeys, frozen=True, kw_only=True):
    """The whole file."""

    name: Identifier | None = None
    version: Text = "1"
    intended_use: Text | None = None
    training_data: Text | None = None
    malignant: TextList | None = None
    image: ImageSection = ImageSection()
    table: TableSection = TableSection()
    thresholds: ThresholdsSection = ThresholdsSection()
    members: tuple[MemberSection, ...] = ()
    fusion: dict[str, dict[str, Any]] = field(default_factory=dict)


class SpecError(ConfigError):
    """An invalid spec. `remedy` defaults to that of the last part of `key` found in REMEDIES."""

    def __init__(self, key: str, problem: str = "is missing", remedy: str | None = None) -> None:
        known_keys = [part for part in re.findall(r"\w+", key) if part in REMEDIES]
        super().__init__(key, problem, remedy or REMEDIES[known_keys[-1]])


def convert_section[T](
    values: dict[str, Any], section_type: type[T], key_prefix: str = "", remedy: str | None = None
) -> T:
    """Call `convert_config`, and raise its errors as SpecError so that each has a remedy."""
    try:
        return convert_config(values, section_type, key_prefix)
    except ConfigError as error:
        raise SpecError(error.key, error.problem, remedy or error.remedy) from None


def sanitize_name(name: str) -> str:
    """Replace each character that is invalid in a bundle or member name with an underscore."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)


def resolve_members(
    spec: ExportSpec, model_path: str | None, spec_directory: Path
) -> list[MemberSection]:
    """Return a section for each model, with its name, its path and its inherited keys set."""
    if model_path and spec.members:
        raise SpecError("members", "and MODEL are both specified", "remove one of them")
    if not (sections := [MemberSection(file=model_path)] if model_path else spec.members):
        raise UsageError("pass a MODEL, or a --spec that lists [[members]]")
    stems = [Path(section.file).stem for section in sections]
    members: dict[str, MemberSection] = {}
    for section, stem in zip(sections, stems, strict=True):
        name = section.name or sanitize_name(
            stem if stems.count(stem) == 1 else Path(section.file).name
        )
        if name in members:
            raise SpecError("members.name", f"is {name} twice", "use a unique name for each member")
        members[name] = replace(
            _inherit_keys(section, spec),
            name=name,
            file=model_path or str(spec_directory / section.file),
            image=_inherit_keys(section.image, spec.image),
            table=_inherit_keys(section.table, spec.table),
        )
    return list(members.values())


def _inherit_keys[T: StrictStruct](section: T, parent: StrictStruct) -> T:
    omitted = [name for name, value in asdict(section).items() if value is None]
    return replace(section, **{name: getattr(parent, name) for name in omitted})
