"""`Result` for one case, and the columnar `ResultBatch` for many."""

from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from math import isnan
from typing import Any, Literal, Self, TypedDict

import msgspec
import numpy as np

from bcsdk.errors import ErrorCode, ErrorMessage, get_error_code
from bcsdk.inputs.batch import select_items
from bcsdk.reasons import get_reason_code
from bcsdk.types import Array

# "fallback" is the node, for a case that could not be sent to the server.
type Location = Literal["node", "cloud", "fallback"]


class SlideSummary(TypedDict):
    """What a slide's result says about its tiles."""

    mpp: float  # micrometers per pixel of level 0
    tile_count: int  # of those that have tissue and a prediction
    positive_tile_count: int
    largest_region_mm: float  # the length of the largest region of positive tiles
    damaged_tile_count: int
    outlier_tile_count: int


@dataclass(frozen=True)
class Result:
    """The prediction for one case, or the reason why there is none.

    Attributes:
        id: The case's id, or else its image path, or else None.
        status: "ok", or "error". An error has no label, probabilities, reasons or members.
        label: The predicted class.
        probability: The probability of malignancy, whatever the label.
        probabilities: The probability of each class.
        review: Whether a person should review the case.
        reasons: Why the case needs review.
        members: Each member's probability of malignancy; None if the member did not run or its
            input was missing.
        model: The model's `name`, `version`, `digest`, `rule` and `operating_point`.
        profile: The profile that ran: "exact", "balanced" or "fast".
        error: The error message if `status` is "error".
        source: The table or file that the case came from; None for a case in memory.
        error_code: The `ErrorCode` value if `status` is "error".
        reason_codes: The `ReasonCode` value of each item of `reasons`.
        warning_codes: The model's limitations, which do not set `review`.
        input_hash: The hash of the case's content, by which `bcsdk infer --resume` detects a
            change; None outside that command.
        slide: For a whole slide: `mpp`, `tile_count`, `positive_tile_count`, `largest_region_mm`,
            `damaged_tile_count` and `outlier_tile_count`. Otherwise None.
    """

    id: str | None
    status: Literal["ok", "error"]
    label: str | None
    probability: float | None
    probabilities: dict[str, float] | None
    review: bool
    reasons: list[str]
    members: dict[str, float | None]
    model: dict[str, str]
    profile: str
    error: str | None
    # Codes are strings, so that a node accepts those of a later server.
    source: str | None = None
    error_code: str | None = None
    reason_codes: list[str] = field(default_factory=list)
    warning_codes: list[str] = field(default_factory=list)
    input_hash: str | None = None
    slide: SlideSummary | None = None

    def to_json(self) -> str:
        """Encode the result as `bcsdk infer` prints it.

        Returns:
            One line of JSON, without a line break.
        """
        return msgspec.json.encode(self).decode()


@dataclass(frozen=True)
class RoutedResult(Result):
    """A result that also says where it was computed."""

    _: KW_ONLY
    judged: Location

    @classmethod
    def from_result(cls, result: Result, location: Location) -> Self:
        """Return a copy of `result` with `judged` set to `location`."""
        fields: dict[str, Any] = vars(result) | {"judged": location}
        return cls(**fields)


def add_reasons[R: Result](result: R, reasons: Sequence[str]) -> R:
    """Return a copy of `result` with those of `reasons` that it lacks. An error gets none."""
    if result.error is not None:
        return result
    merged = [*result.reasons, *(r for r in dict.fromkeys(reasons) if r not in result.reasons)]
    codes = [*result.reason_codes, *map(get_reason_code, merged[len(result.reason_codes) :])]
    return replace(result, review=bool(merged), reasons=merged, reason_codes=codes)


def get_error_message(result: Result) -> ErrorMessage:
    """Return the message of a failed result, with its code if this version knows that."""
    code = ErrorCode.__members__.get((result.error_code or "").upper(), ErrorCode.INVALID_INPUT)
    return ErrorMessage(result.error or "", code)


@dataclass(frozen=True)
class ResultMetadata:
    """What all results of one model have in common."""

    classes: tuple[str, ...]
    members: tuple[str, ...]
    model: dict[str, str]
    profile: str
    has_modalities: bool = False  # whether each member reads an input that a case may lack
    has_locations: bool = False  # whether the results are `RoutedResult`s
    positive_class: str = "malignant"  # what `Result.probability` is the probability of
    warning_codes: tuple[str, ...] = ()
    has_slides: bool = False  # whether the model takes whole slides

    def create_result(
        self,
        case_id: str | None,
        label_index: int,
        malignant_probability: float,
        probabilities: list[float],
        member_probabilities: list[float],
        reasons: list[str],
        source: str | None = None,
        input_hash: str | None = None,
    ) -> Result:
        """Create a successful result. NaN in `member_probabilities` becomes None."""
        members: dict[str, float | None] = dict(zip(self.members, member_probabilities))  # noqa: B905
        if isnan(sum(member_probabilities)):
            members = {name: None if value != value else value for name, value in members.items()}
        fields = {
            "id": case_id,
            "status": "ok",
            "label": self.classes[label_index],
            "probability": malignant_probability,
            "probabilities": dict(zip(self.classes, probabilities)),  # noqa: B905
            "review": bool(reasons),
            "reasons": reasons,
            "members": members,
            "model": self.model.copy(),
            "profile": self.profile,
            "error": None,
            "source": source,
            "error_code": None,
            "reason_codes": [*map(get_reason_code, reasons)] if reasons else [],
            "warning_codes": [*self.warning_codes],
            "input_hash": input_hash,
            "slide": None,
        }
        # A frozen dataclass's __init__ takes longer than some models do, as does zip(strict=).
        result = object.__new__(Result)
        object.__setattr__(result, "__dict__", fields)
        return result

    def create_error_result(
        self,
        case_id: str | None,
        message: str,
        source: str | None = None,
        input_hash: str | None = None,
    ) -> Result:
        """Create the result of a case that failed. `message` may be an ErrorMessage."""
        return Result(
            id=case_id,
            status="error",
            label=None,
            probability=None,
            probabilities=None,
            review=False,
            reasons=[],
            members={},
            model=self.model.copy(),
            profile=self.profile,
            error=str(message),
            source=source,
            error_code=get_error_code(message).value,
            input_hash=input_hash,
        )


class ResultBatch(msgspec.Struct, frozen=True):
    """Results by column, with one row per case. Numbers are undefined for the rows in `errors`."""

    metadata: ResultMetadata
    ids: list[str | None]
    labels: Array  # class indices
    malignant_probabilities: Array
    probabilities: Array  # (cases, classes)
    member_probabilities: Array  # (cases, members)
    reasons: dict[int, list[str]]  # by row; rows may share a list, so replace it to change it
    errors: dict[int, str]  # by row
    sources: Sequence[str | None]
    input_hashes: Sequence[str | None]
    exit_indices: Array | None = None  # the fast profile's early exit per case; NaN for none
    values: dict[str, Array] = msgspec.field(default_factory=dict)  # the `extra_outputs`
    flag_scores: dict[str, Array] = msgspec.field(default_factory=dict)  # empty on a fog node
    slides: dict[int, SlideSummary] = msgspec.field(default_factory=dict)  # by row
    # These three are set if `metadata.has_locations`.
    profiles: list[str] | None = None
    locations: list[Location] | None = None
    # A server may run another profile, whose members `member_probabilities` has no columns for.
    routed_results: list[RoutedResult] | None = None

    @classmethod
    def from_routed_results(cls, metadata: ResultMetadata, results: Sequence[RoutedResult]) -> Self:
        """Collect results from the node and the server into one batch."""
        classes = metadata.classes
        numbers = np.full((len(results), 1 + len(classes) + len(metadata.members)), np.nan)
        for row, result in zip(numbers, results, strict=True):
            if result.probabilities:
                members = map(result.members.get, metadata.members)
                row[:] = result.probability, *result.probabilities.values(), *members
        return cls(
            metadata,
            ids=[result.id for result in results],
            labels=np.array([classes.index(result.label or classes[0]) for result in results]),
            malignant_probabilities=numbers[:, 0],
            probabilities=numbers[:, 1 : 1 + len(classes)],
            member_probabilities=numbers[:, 1 + len(classes) :],
            reasons={i: result.reasons for i, result in enumerate(results) if result.reasons},
            errors={i: get_error_message(r) for i, r in enumerate(results) if r.error is not None},
            sources=[result.source for result in results],
            input_hashes=[result.input_hash for result in results],
            slides={i: result.slide for i, result in enumerate(results) if result.slide},
            profiles=[result.profile for result in results],
            locations=[result.judged for result in results],
            routed_results=list(results),
        )

    def add_reason(self, index: int, reason: str) -> None:
        """Add a review reason to the case at `index`, unless it failed or has that reason."""
        if index in self.errors or reason in self.reasons.get(index, ()):
            return
        self.reasons[index] = [*self.reasons.get(index, ()), reason]
        if self.routed_results is not None:
            self.routed_results[index] = add_reasons(self.routed_results[index], [reason])

    def select_results(self, indices: list[int]) -> ResultBatch:
        """Return the results at `indices`, without the stage values. `indices` cannot be empty."""
        if self.routed_results is not None:
            selected = [self.routed_results[index] for index in indices]
            return self.from_routed_results(self.metadata, selected)
        return ResultBatch(
            self.metadata,
            ids=[self.ids[index] for index in indices],
            labels=self.labels[indices],
            malignant_probabilities=self.malignant_probabilities[indices],
            probabilities=self.probabilities[indices],
            member_probabilities=self.member_probabilities[indices],
            reasons=select_items(self.reasons, indices),
            errors=select_items(self.errors, indices),
            sources=[self.sources[index] for index in indices],
            input_hashes=[self.input_hashes[index] for index in indices],
            slides=select_items(self.slides, indices),
        )

    def __len__(self) -> int:
        return len(self.ids)

    def __iter__(self) -> Iterator[Result]:
        if self.routed_results is not None:
            return iter(self.routed_results)
        if self.slides:
            return (replace(r, slide=self.slides.get(i)) for i, r in enumerate(self._iter_rows()))
        return self._iter_rows()

    def _iter_rows(self) -> Iterator[Result]:
        rows = zip(
            self.labels.tolist(),
            self.malignant_probabilities.tolist(),
            self.probabilities.tolist(),
            self.member_probabilities.tolist(),
            self.sources,
            self.input_hashes,
            strict=True,
        )
        for index, (label, probability, probabilities, members, source, input_hash) in enumerate(
            rows
        ):
            if index in self.errors:
                yield self.metadata.create_error_result(
                    self.ids[index], self.errors[index], source, input_hash
                )
            else:
                yield self.metadata.create_result(
                    self.ids[index],
                    label,
                    probability,
                    probabilities,
                    members,
                    [*self.reasons.get(index, ())],
                    source,
                    input_hash,
                )
