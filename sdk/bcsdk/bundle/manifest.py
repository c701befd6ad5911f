"""The schema of manifest.json, which docs/reference/bundle-format.md describes.

The fast profile's `model_hash` covers the encoded manifest, so a stored key, a field's position
and a default cannot change without invalidating existing bundles.
"""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, field

from bcsdk.bundle.input_spec import InputSpec
from bcsdk.errors import BundleError, validate_choice
from bcsdk.stages import AnyStage
from bcsdk.stages.base import MAX_NAMES
from bcsdk.types import Probability, StrictStruct

FORMAT_VERSION = 2  # of new bundles; each version's schema includes the earlier ones
MAX_BALANCED_VALUES = 8  # of networks and of their outputs: a case tests 2^n combinations of errors
MAX_MARGIN = 10.0
_LENGTH_LIMIT = Meta(max_length=MAX_NAMES)

type _Margin = Annotated[float, Meta(gt=0, le=MAX_MARGIN)]


class OperatingPoint(StrictStruct, frozen=True):
    """The probability from which a case is malignant, and the interval flagged for review."""

    threshold: Probability
    review: tuple[Probability, Probability]


class Decision(StrictStruct, frozen=True, kw_only=True):
    """How stage outputs are converted to a label and review reasons."""

    probabilities: str
    operating_points: Annotated[dict[str, OperatingPoint], Meta(min_length=1)]
    members: dict[str, str] = field(default_factory=dict)  # name in results -> value name
    max_spread: Probability | None = None  # of the members' standard deviation, without review
    biopsy: str | None = None  # the member that a risk record may adjust but not override
    flags: dict[str, str] = field(default_factory=dict)  # value name -> review reason if positive

    def __post_init__(self) -> None:
        if self.biopsy is not None and self.biopsy not in self.members:
            raise ValueError(f"biopsy must name a member; got {self.biopsy!r}")
        if self.max_spread is not None and not self.members:
            raise ValueError("max_spread needs members")
        if len(self.members) > MAX_NAMES:
            raise ValueError(f"a decision has at most {MAX_NAMES} members")
        if not self.flags.keys().isdisjoint([self.probabilities, *self.members.values()]):
            raise ValueError("a flag cannot also be probabilities")

    @property
    def value_names(self) -> list[str]:
        """The stage outputs that the decision reads."""
        return [self.probabilities, *self.members.values(), *self.flags]


class EarlyExit(StrictStruct, frozen=True, kw_only=True):
    """A point where a case exits if its prediction is stable under the estimates' errors.

    Attributes:
        estimates: The value that approximates each member's output. Other members run exactly.
        skipped: The estimated members whose networks have not run in any precision.
        outlier_score: A value that is positive for an outlier, which then takes no exit.
        error_samples: Samples of the error in the logarithm of each estimate and class. Each is
            applied with both signs.
        expected: The estimates' log odds for the self-test images, within `tolerance`.
        disabled: Set if no case of the acceptance test took this exit.
    """

    estimates: Annotated[dict[str, str], Meta(min_length=1)]
    skipped: tuple[str, ...] = ()
    outlier_score: str = field(name="guard")
    error_samples: Annotated[tuple[tuple[float, ...], ...], Meta(min_length=1, max_length=1024)] = (
        field(name="errors")
    )
    expected: tuple[float, ...] = ()
    tolerance: float = 0.0
    disabled: bool = field(default=False, name="closed")

    @property
    def value_names(self) -> list[str]:
        """The stage outputs that the exit reads."""
        return [*self.estimates.values(), self.outlier_score]


class FastProfile(StrictStruct, frozen=True, kw_only=True):
    """The configuration of the fast profile that passed the acceptance test.

    Attributes:
        student: Whether the first exit uses a student network.
        downscale_levels: For each codec, the maximum n for decoding at 1/2^n scale.
        device: The device of the acceptance test, and the only one on which the profile runs.
        agreement_bound: The one-sided 95% lower bound of the agreement with the exact profile.
        model_hash: A hash of the model that was tested.
    """

    rule: str
    operating_point: str
    exits: Annotated[tuple[EarlyExit, ...], Meta(min_length=1), _LENGTH_LIMIT]
    student: bool = False
    downscale_levels: dict[str, Annotated[int, Meta(ge=1, le=8)]] = field(
        default_factory=dict, name="halvings"
    )
    device: Literal["cpu", "cuda"] = "cpu"
    agreement_bound: Probability = field(default=0.0, name="bound")
    model_hash: str = field(default="", name="seal")


class BalancedProfile(StrictStruct, frozen=True, kw_only=True):
    """The networks that run in INT16, and bounds on the errors that this causes.

    Attributes:
        margins: By network and then by value. The margin of class probabilities bounds the error
            in the log odds of any two classes. That of an outlier score bounds its error at 0.
        image_count: The number of real images on which the errors were measured.
        recheck_fraction: The fraction of INT16 network runs that were repeated in FP32 for those.
    """

    margins: Annotated[
        dict[str, Annotated[dict[str, _Margin], Meta(max_length=MAX_BALANCED_VALUES)]],
        Meta(min_length=1, max_length=MAX_BALANCED_VALUES),
    ]
    image_count: Annotated[int, Meta(ge=0)] = 0
    recheck_fraction: Probability = 0.0

    @property
    def is_faster(self) -> bool:
        """Whether INT16, which takes two thirds of FP32's time, saves more than rechecks cost."""
        return self.recheck_fraction < 1 / 3


class ModelCard(StrictStruct, frozen=True, kw_only=True):
    """A model's intended use, provenance and metrics."""

    intended_use: str
    training_data: str
    notes: tuple[str, ...] = ()
    # Row -> metric -> [estimate] or [estimate, low, high].
    metrics: dict[str, dict[str, tuple[float | None, ...]]] = field(default_factory=dict)
    training: dict[str, Any] = field(default_factory=dict)  # config, seed and other records
    keeps_training_points: tuple[str, ...] = ()  # members that store them, such as an SVM
    untrained: bool = False  # random weights, for benchmarks only
    classes_assumed: bool = False  # `export` was not told which class is malignant


class SelfTestCase(StrictStruct, frozen=True, kw_only=True):
    """An input, and the probabilities expected for it under each rule."""

    image: str | None = None  # a file of the bundle
    row: dict[str, float] = field(default_factory=dict)
    expected: dict[str, tuple[float, ...]] = field(default_factory=dict)


class FileEntry(StrictStruct, frozen=True):
    """The size in bytes and the checksum of a file of the bundle."""

    size: Annotated[int, Meta(ge=0)]
    sha256: str


class Manifest(StrictStruct, frozen=True, kw_only=True):
    """The complete description of a model. `decisions` is keyed by rule, with the default first."""

    format_version: int
    name: str
    version: str
    classes: Annotated[tuple[str, ...], Meta(min_length=2), _LENGTH_LIMIT]
    malignant: Annotated[tuple[str, ...], Meta(min_length=1)]
    inputs: InputSpec
    stages: Annotated[tuple[AnyStage, ...], _LENGTH_LIMIT]
    decisions: Annotated[dict[str, Decision], Meta(min_length=1)]
    card: ModelCard
    fast: FastProfile | None = None
    self_test: Annotated[tuple[SelfTestCase, ...], _LENGTH_LIMIT] = ()
    files: dict[str, FileEntry] = field(default_factory=dict)
    balanced: BalancedProfile | None = None

    def __post_init__(self) -> None:
        if len(set(self.classes)) < len(self.classes):
            raise ValueError("classes must differ")
        if not set(self.malignant) < set(self.classes):
            raise ValueError("malignant must list some of the classes, and not all")
        defined = set(self.inputs.names)
        per_case = {"image"}
        for stage in self.stages:
            readable = per_case & defined if stage.per_case else defined
            _validate_references(stage.inputs, readable, stage.name)
            if len(set(stage.outputs) - defined) < len(stage.outputs):
                raise ValueError(f"{stage.name} writes a value that already exists")
            defined.update(stage.outputs)
            per_case.update(stage.outputs if stage.per_case else ())
        for rule, decision in self.decisions.items():
            _validate_references(decision.value_names, defined - per_case, f"the decision {rule}")
        if fast := self.fast:
            if not self.inputs.image or fast.rule not in self.decisions:
                raise ValueError("the fast profile needs an image input, and one of the rules")
            for early_exit in fast.exits:
                names = *early_exit.estimates, *early_exit.value_names
                _validate_references(names, defined - per_case, "an exit")
        if self.balanced and not self.inputs.image:
            raise ValueError("the balanced profile needs an image input")

    @property
    def self_test_images(self) -> list[str]:
        """The file names of the self-test images."""
        return [case.image for case in self.self_test if case.image]

    def resolve_rule(self, rule: str | None = None) -> str:
        """Return `rule`, or the default rule. Raise UsageError if it is unknown."""
        rule = rule or next(iter(self.decisions))
        validate_choice("the rule", rule, self.decisions)
        return rule

    def get_decision(self, rule: str | None = None) -> Decision:
        """Return the decision of `rule`, or of the default rule."""
        return self.decisions[self.resolve_rule(rule)]

    def resolve_operating_point(
        self, rule: str | None = None, operating_point: str | None = None
    ) -> str:
        """Return `operating_point`, or the rule's default. Raise UsageError if it is unknown."""
        points = self.get_decision(rule).operating_points
        operating_point = operating_point or next(iter(points))
        validate_choice("the operating point", operating_point, points)
        return operating_point


def _validate_references(names: Iterable[str], defined: set[str], consumer: str) -> None:
    if missing := [name for name in names if name not in defined]:
        raise ValueError(f"{consumer} reads {missing[0]!r}, which nothing before it provides")


class _ManifestVersion(msgspec.Struct):
    format_version: int


def parse_manifest(data: bytes) -> Manifest:
    """Decode and validate manifest.json. Raise BundleError if it is invalid or too new."""
    try:
        version = msgspec.json.decode(data, type=_ManifestVersion).format_version
        if not 1 <= version <= FORMAT_VERSION:
            cause = (
                "a newer bcsdk wrote it: upgrade" if version > FORMAT_VERSION else "it is damaged"
            )
            raise BundleError(
                f"its format version is {version}, and this bcsdk reads 1 to {FORMAT_VERSION}; "
                f"{cause}"
            )
        return msgspec.json.decode(data, type=Manifest)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BundleError(f"its manifest is not valid: {error}") from None
