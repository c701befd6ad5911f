"""The explanation of one case, as it is written to explanation.json."""

from msgspec import Struct, field

from bcsdk.runtime.results import Result
from bcsdk.types import Box, Region


class NetworkView(Struct, frozen=True):
    """The activations for one input image of a network, such as a tile."""

    region: Region = field(name="place")
    log_odds: float
    cells: list[list[float]]  # row-major; they divide `region` evenly, and average to `log_odds`


class AttentionMap(Struct, frozen=True):
    """An attention gate. Its overlay spans the range from `min_value` to `max_value`."""

    file: str
    min_value: float = field(name="least")
    max_value: float = field(name="most")


class NetworkMap(Struct, frozen=True):
    """The class activation map and the attention maps of one network."""

    file: str
    views: list[NetworkView]
    attention: list[AttentionMap]


class ActivationMaps(Struct, frozen=True, kw_only=True):
    """The maps of all networks for one image."""

    target: str  # the class that the maps show evidence for
    width: int  # of the original image
    height: int
    box: Box  # the part of the image that the model received
    networks: dict[str, NetworkMap]
    consensus: str | None  # a file name; None if no network has a map
    missing: dict[str, str]  # member -> why it has no map


class Attribution(Struct, frozen=True, kw_only=True):
    """SHAP values. `base` and `values` sum to `prediction`."""

    file: str
    title: str
    background: str
    base: float
    values: dict[str, float]
    prediction: float
    exact: bool  # False if estimated from a sample of the coalitions


class TransportExplanation(Struct, frozen=True, kw_only=True):
    """The fusion with a risk record: `fused = image + up * plan[0][1] - down * plan[1][0]`."""

    file: str
    image: float
    risk: float
    risk_at_image_prior: float
    plan: list[list[float]]  # rows are the image's classes, columns the record's; benign first
    up: float
    down: float
    fused: float
    moved: float
    label_of_image_alone: str


class Explanation(Struct, kw_only=True):
    """A result with every explanation that applies to its model."""

    result: Result
    maps: ActivationMaps | None = None
    shap: dict[str, Attribution] = field(default_factory=dict)
    transport: TransportExplanation | None = None
    notes: list[str] = field(default_factory=list)
    directory: str = field(default="", name="folder")  # relative to the output directory
