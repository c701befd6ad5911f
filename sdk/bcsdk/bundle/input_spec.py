"""The inputs that a bundle accepts."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta, field

from bcsdk.types import Box, StrictStruct
from bcsdk_kernels.stages import pad_box

# Micrometers per pixel: from an oil-immersion objective to an overview scan.
MIN_MPP = 0.05
MAX_MPP = 20.0
MIN_SLIDE_TILES_PER_SIDE = 2  # a smaller tiled TIFF is one of the model's own images

type Mpp = Annotated[float, Meta(ge=MIN_MPP, le=MAX_MPP)]
type TileSize = Annotated[int, Meta(ge=16, le=4096)]
# The context added on every side of a box, as a fraction of the box's longer side.
type BoxMargin = Annotated[float, Meta(ge=0, le=4)]
type _SideLength = Annotated[int, Meta(ge=1)]
type _Codes = Annotated[tuple[int | float, ...], Meta(max_length=4096)]


class BinnedMeasurement(StrictStruct, frozen=True, kw_only=True):
    """A quantity that is accepted in place of a code, such as age in years for an age group."""

    name: str
    aliases: tuple[str, ...] = ()
    low: float
    high: float
    edges: tuple[float, ...]  # the lower bound of each bin but the first
    codes: _Codes

    def __post_init__(self) -> None:
        if len(self.codes) != len(self.edges) + 1 or list(self.edges) != sorted(self.edges):
            raise ValueError("a measure needs ascending edges, and one more code than edges")

    def format_range(self) -> str:
        """Format the valid range for a message."""
        return f"from {self.low:g} to {self.high:g}"


class Column(StrictStruct, frozen=True, kw_only=True):
    """A numeric or categorical input column.

    Attributes:
        training_range: A value outside it flags the case for review.
        codes: If not empty, the only valid values.
        unknown_code: The code that means a missing value.
        category_labels: The code for each text label.
        label_aliases: Names under which only labels are accepted, because a number there could
            belong to another coding scheme.
    """

    name: str
    aliases: tuple[str, ...] = ()
    training_range: tuple[float, float] | None = field(default=None, name="usual")
    codes: _Codes = ()
    unknown_code: int | float | None = field(default=None, name="unknown")
    category_labels: dict[str, float] = field(default_factory=dict, name="words")
    label_aliases: tuple[str, ...] = field(default=(), name="word_aliases")
    measurement: BinnedMeasurement | None = field(default=None, name="measure")

    @property
    def has_internal_codes(self) -> bool:
        """Whether the codes only enumerate the labels, so that a case must give the label."""
        return (
            bool(self.category_labels)
            and self.unknown_code is None
            and sorted(self.category_labels.values()) == [*self.codes] == [*range(len(self.codes))]
        )

    def to_cell(self, value: Any) -> Any:
        """Return the label for an internal code, and any other `value` unchanged."""
        labels = self.category_labels if self.has_internal_codes else {}
        return next((label for label, code in labels.items() if code == value), value)

    def format_allowed_values(self) -> str:
        """Format the valid codes and labels for a message."""
        if self.has_internal_codes:
            return "one of " + ", ".join(self.category_labels)
        unknown = [] if self.unknown_code is None else [f"{self.unknown_code} (unknown)"]
        return "one of " + ", ".join([*map(str, self.codes), *unknown, *self.category_labels])


class TableInput(StrictStruct, frozen=True, kw_only=True):
    """A row of numbers. Stages receive it as `table`: float64, with NaN for a missing value."""

    columns: Annotated[tuple[Column, ...], Meta(min_length=1)]
    allow_missing: bool = field(default=False, name="blanks")  # both cells and whole columns
    # The column names of published files that have no header row.
    headerless_layouts: tuple[tuple[str, ...], ...] = field(default=(), name="headerless")


class ImageInput(StrictStruct, frozen=True, kw_only=True):
    """An image. Stages receive it as `image`: uint8, (H, W, 3) if `color`, otherwise (H, W)."""

    subject: Literal["histology", "mammogram", "any"]
    color: bool = field(name="colour")
    framing: Literal["crop", "whole"] | None = None  # of the training mammograms
    # The minimum and maximum of the training images' longer side.
    side_range: tuple[_SideLength, _SideLength] | None = field(default=None, name="sides")
    # Micrometers per pixel of the training images. A bundle without it takes no slide.
    mpp: Mpp | None = None
    # The side of a slide's tiles at `mpp`, in pixels; by default that of the first resize stage.
    tile_size: TileSize | None = None
    box_margin: BoxMargin = 0.0

    def __post_init__(self) -> None:
        if self.mpp and self.subject == "mammogram":
            raise ValueError("mpp applies to slides, so not to the subject mammogram")
        if self.tile_size and not self.mpp:
            raise ValueError("tile_size needs mpp")

    def pad_box(self, box: Box, image_width: int, image_height: int) -> Box:
        """Return `box` with `box_margin` on every side, clipped to the image."""
        return pad_box(box, self.box_margin, image_width, image_height)

    def format_summary(self) -> str:
        """Describe the expected images in one line."""
        parts = ["color" if self.color else "grayscale", self.subject]
        if self.framing:
            parts.append("a lesion crop or a box" if self.framing == "crop" else "a whole image")
        if self.box_margin:
            parts.append(f"a box gets a margin of {self.box_margin:.0%}")
        if self.side_range:
            parts.append(f"trained on {self.side_range[0]} to {self.side_range[1]} pixels")
        if self.mpp:
            parts.append(f"slides at {self.mpp:g} um/px")
        return ", ".join(parts)


class InputSpec(StrictStruct, frozen=True):
    """A bundle's inputs. A case needs at least one; stages whose inputs are missing are skipped."""

    image: ImageInput | None = None
    table: TableInput | None = None

    def __post_init__(self) -> None:
        if not self.names:
            raise ValueError("a bundle needs an image or a table as input")

    @property
    def names(self) -> list[str]:
        """The names of the input values."""
        return [name for name in ("image", "table") if getattr(self, name)]

    def to_case(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Convert the model's `values` by column name to a case, which has labels for codes."""
        columns = {column.name: column for column in self.table.columns} if self.table else {}
        return {
            name: columns[name].to_cell(value) if name in columns else value
            for name, value in values.items()
        }
