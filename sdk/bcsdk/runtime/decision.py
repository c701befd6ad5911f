"""Turn probabilities into a label and review flags. The rules are in bcsdk/decision.h."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from bcsdk.bundle import Decision
from bcsdk.errors import validate_choice
from bcsdk.reasons import ReasonCode, format_reason
from bcsdk.types import Array
from bcsdk_kernels.rows import Classifier

BORDERLINE = format_reason(ReasonCode.BORDERLINE)
DISAGREEMENT = format_reason(ReasonCode.MEMBERS_DISAGREE)
RISK_LOWERS = format_reason(ReasonCode.RISK_LOWERS)
RISK_RAISES = format_reason(ReasonCode.RISK_RAISES)
NO_IMAGE = format_reason(ReasonCode.NO_IMAGE)


class Classification(NamedTuple):
    """The decision for a batch, with one row per case."""

    labels: Array  # class indices
    malignant_probabilities: Array
    flags: Array  # one column per item of `DecisionPolicy.review_reasons`
    member_probabilities: Array  # of malignancy; one column per member of the decision

    @property
    def review(self) -> Array:
        """Whether each case has any flag."""
        has_flag: Array = self.flags.any(axis=1)
        return has_flag


class DecisionPolicy:
    """A `Decision` at one of its operating points; by default the first."""

    def __init__(
        self,
        decision: Decision,
        classes: Sequence[str],
        malignant_classes: Sequence[str],
        operating_point: str | None = None,
    ) -> None:
        operating_point = operating_point or next(iter(decision.operating_points))
        validate_choice("the operating point", operating_point, decision.operating_points)
        self.decision = decision
        self.operating_point = decision.operating_points[operating_point]
        self.malignant_indices = [i for i, name in enumerate(classes) if name in malignant_classes]
        # In the order of the kernel's flags.
        self.review_reasons = [
            BORDERLINE,
            *([DISAGREEMENT] if decision.max_spread is not None else []),
            *([RISK_LOWERS, RISK_RAISES, NO_IMAGE] if decision.biopsy else []),
            *decision.flags.values(),
        ]
        self.classifier = Classifier(
            bytes(name in malignant_classes for name in classes),
            self.operating_point.threshold,
            *self.operating_point.review,
            len(decision.members),
            -1 if decision.max_spread is None else decision.max_spread,
            [*decision.members].index(decision.biopsy) if decision.biopsy else -1,
            len(decision.flags),
            tuple(self.review_reasons),
        )

    def sum_malignant_classes(self, probabilities: Array) -> Array:
        """Return the probability of malignancy for each row of (cases, classes)."""
        return self.classifier.sum_malignant_classes([probabilities], len(probabilities))[:, 0]

    def classify_values(self, values: Mapping[str, Array]) -> Classification:
        """Classify stage outputs of shape (cases, width). An absent member or flag is NaN."""
        decision = self.decision
        return Classification(
            *self.classifier.classify_cases(
                values[decision.probabilities],
                [*map(values.get, decision.members.values())],
                [*map(values.get, decision.flags)],
            )
        )
