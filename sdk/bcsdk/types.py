"""Type aliases and the base struct that every layer uses."""

from typing import Annotated, Any

import msgspec
from numpy.typing import NDArray

type Array = NDArray[Any]
type Probability = Annotated[float, msgspec.Meta(ge=0, le=1)]

# Both are (x, y, width, height) in pixels of the original image.
type Box = tuple[int, int, int, int]
type Region = tuple[float, float, float, float]


class StrictStruct(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A struct that rejects unknown fields, because ignoring one could change a prediction."""
