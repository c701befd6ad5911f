"""The input of an evaluation report: ground truth, and the predictions of any number of models."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from bcsdk.reporting.text import TextTable
from bcsdk.types import Array
from bcsdk_export.metrics.classification import GroundTruth

# "whole" is the primary model, and "unchanged" is that model before recalibration. These values
# appear in `bcsdk evaluate --json`.
type Role = Literal["whole", "member", "rule", "baseline", "unchanged"]


@dataclass(frozen=True)
class Prediction:
    """The outputs of one model. A baseline is compared with the primary model by paired tests."""

    probabilities: Array  # (cases, classes); NaN for a case without a prediction
    role: Role = "member"
    labels: Array | None = None  # class indices; None derives them at the standard threshold
    review: Array | None = None  # whether each case was flagged for review


@dataclass(frozen=True)
class EvaluationData:
    """Everything from which a report is computed, for a bundle or for a cross-validation."""

    title: str
    truth: GroundTruth
    predictions: Mapping[str, Prediction]  # the first is the primary model; it covers every case
    metadata: Mapping[str, str] = field(default_factory=dict)  # such as the bundle and data paths
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()
    failures: Sequence[tuple[str, str]] = ()  # the id and error message of each excluded case
    subgroups: Mapping[str, Sequence[str]] = field(default_factory=dict)  # column -> case values
    folds: Array | None = None  # the fold of each case; None assigns patients to folds at random
    per_patient: bool = True  # False if `truth.groups` are not patients
    # The mean plan of a Sinkhorn fusion: image classes in rows, risk model classes in columns.
    transport_plan: Array | None = None
    # Modality -> percentage of cases from which it is withheld -> the primary model's prediction.
    dropout: Mapping[str, Mapping[int, Prediction]] = field(default_factory=dict)
    fitness_curve: Sequence[float] = ()  # a particle swarm's best fitness after each iteration
    tables: Sequence[TextTable] = ()  # appended to the report unchanged
