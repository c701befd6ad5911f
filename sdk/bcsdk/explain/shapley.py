"""SHAP values of a row's columns, and of the members of an ensemble."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bcsdk.bundle import Decision, Manifest
from bcsdk.errors import InputError, UsageError
from bcsdk.explain.explanation import Attribution
from bcsdk.inputs.parser import CaseParser
from bcsdk.inputs.tables.reader import read_table
from bcsdk.runtime.decision import DecisionPolicy
from bcsdk.runtime.pipeline import select_dependent_stages
from bcsdk.stages import Network, Sinkhorn, StageBuilder, TreeEnsemble
from bcsdk.stages.graph import StageGraph, StageValues, select_stages
from bcsdk.system.packages import is_installed
from bcsdk.types import Array

# Maps a boolean (coalitions, features) mask to the probability given only the features in each.
type ValueFunction = Callable[[Array], Array]

MAX_BACKGROUND_ROWS = 64
_MAX_COLUMNS = 512
_MAX_EXACT_FEATURES = 11
_SAMPLED_COALITION_COUNT = 1 << _MAX_EXACT_FEATURES  # plus two per feature
_MAX_BATCH_ELEMENTS = 1 << 20


class ShapBackground(NamedTuple):
    """The rows whose values replace a column outside a coalition, and their description."""

    rows: Array
    description: str


def create_default_background(manifest: Manifest) -> ShapBackground:
    """Use missing values or the synthetic self-test rows: a bundle has no patient records."""
    assert manifest.inputs.table
    names = [column.name for column in manifest.inputs.table.columns]
    if manifest.inputs.table.allow_missing:
        return ShapBackground(
            np.full((1, len(names)), np.nan), "a record with every column unknown"
        )
    complete_rows = [case.row for case in manifest.self_test if case.row.keys() >= set(names)]
    if not complete_rows:
        raise UsageError("this bundle has no background rows for SHAP; give --background TABLE")
    rows = np.array([[row[name] for name in names] for row in complete_rows[:MAX_BACKGROUND_ROWS]])
    return ShapBackground(rows, f"the {len(rows)} synthetic rows of the bundle's self-test")


def read_background(path: str, parser: CaseParser) -> ShapBackground:
    """Read a table's rows, or a seeded sample of `MAX_BACKGROUND_ROWS` of them."""
    if not parser.column_names:
        raise UsageError("--background requires a model with a table input, but this one has none")
    tables = []
    for batch in read_table(path, parser.aliases):
        if batch.errors:
            index = min(batch.errors)
            raise UsageError(
                f"--background: {batch.add_source_location(index, batch.errors[index])}"
            )
        if batch.table is not None:
            tables.append(batch.table)
    if not (row_count := sum(map(len, tables))):
        raise UsageError(f"--background: {path} has no rows")
    sample_size = min(row_count, MAX_BACKGROUND_ROWS)
    rows = np.random.default_rng(0).choice(np.concatenate(tables), sample_size, replace=False)
    return ShapBackground(rows, f"{len(rows)} of the {row_count} rows of the background table")


def find_member_inputs(manifest: Manifest, decision: Decision) -> dict[str, str]:
    """Map each member to its last value that the fusion reads. Return {} if there is no fusion.

    That can differ from the value in results, which may be calibrated only for reporting.
    """
    stages = select_stages(manifest.stages, [decision.probabilities])
    consumed = {name for stage in stages for name in stage.inputs}
    inputs = {}
    for member, output in decision.members.items():
        ancestors = [stage.name for stage in reversed(select_stages(manifest.stages, [output]))]
        if name := next((name for name in (output, *ancestors) if name in consumed), None):
            inputs[member] = name
    # With a risk record, the transport plan explains the fusion instead.
    return inputs if len(set(inputs.values())) == len(inputs) > 1 and not decision.biopsy else {}


def has_meta_learner(manifest: Manifest, decision: Decision) -> bool:
    """Return whether a trained model combines the members, as in a stack."""
    inputs = list(find_member_inputs(manifest, decision).values())
    stages = select_stages(manifest.stages, [decision.probabilities], inputs)
    return bool(inputs) and any(isinstance(stage, TreeEnsemble | Network) for stage in stages)


class ShapExplainer:
    """Computes SHAP values by running the model's stages on masked inputs."""

    def __init__(
        self,
        manifest: Manifest,
        policy: DecisionPolicy,
        build_stage: StageBuilder,
        background: ShapBackground | None,
    ) -> None:
        table = manifest.inputs.table
        self._columns = [column.name for column in table.columns] if table else []
        if len(self._columns) > _MAX_COLUMNS:
            raise UsageError(f"SHAP supports up to {_MAX_COLUMNS} columns; give --no-shap")
        self._background = background or (create_default_background(manifest) if table else None)
        self._manifest = manifest
        self._policy = policy
        self._build_stage = build_stage
        self._member_inputs = find_member_inputs(manifest, policy.decision)
        feature_count = max(len(self._columns), len(self._member_inputs))
        if feature_count > _MAX_EXACT_FEATURES and not is_installed("shap"):
            raise UsageError(
                f"SHAP values of over {_MAX_EXACT_FEATURES} columns or members need shap, which is "
                "not installed: install bcsdk with its `explain` extra, or give --no-shap"
            )

    def compute_attributions(self, values: StageValues) -> Iterator[tuple[str, Attribution]]:
        """Yield one case's attributions by key. Not thread-safe: shap uses NumPy's global seed."""
        if "table" in values and self._background:
            rows, description = self._background
            targets = {
                "columns": ("The probability, by column", self._policy.decision.probabilities)
            }
            for stage in self._manifest.stages:
                if isinstance(stage, Sinkhorn) and values.keys() >= set(stage.inputs):
                    targets["risk"] = "The record's own risk score, by column", stage.inputs[1]
            for key, (title, target) in targets.items():
                function = self._create_column_function(values, target, rows)
                yield key, _compute_attribution(key, title, description, self._columns, function)
        if self._member_inputs and values.keys() >= set(self._member_inputs.values()):
            yield (
                "members",
                _compute_attribution(
                    "members",
                    "The probability, by member",
                    "members with uniform class probabilities",
                    list(self._member_inputs),
                    self._create_member_function(values),
                ),
            )

    def _create_column_function(
        self, values: StageValues, target: str, background: Array
    ) -> ValueFunction:
        predict = self._create_predictor(values, target, ["table"])

        def evaluate_batch(masks: Array) -> Array:
            rows = np.where(masks[:, None], values["table"], background)
            return np.asarray(predict([np.concatenate(rows)]).reshape(rows.shape[:2]).mean(axis=1))

        batch_size = max(_MAX_BATCH_ELEMENTS // background.size, 1)
        return lambda masks: np.concatenate(
            [evaluate_batch(masks[i : i + batch_size]) for i in range(0, len(masks), batch_size)]
        )

    def _create_member_function(self, values: StageValues) -> ValueFunction:
        names = list(self._member_inputs.values())
        predict = self._create_predictor(values, self._policy.decision.probabilities, names)
        uniform = 1 / len(self._manifest.classes)
        return lambda masks: predict(
            [np.where(masks[:, [i]], values[name], uniform) for i, name in enumerate(names)]
        )

    def _create_predictor(
        self, values: StageValues, target: str, varied_inputs: Sequence[str]
    ) -> Callable[[Sequence[Array]], Array]:
        """Return a function from batches of `varied_inputs` to `target`'s malignant probability."""
        stages, varying = select_dependent_stages(self._manifest.stages, [target], varied_inputs)
        graph = StageGraph(stages, [target], self._build_stage, varied_inputs)
        constants = {target}.union(*(stage.inputs for stage in stages)) & (values.keys() - varying)

        def predict(batches: Sequence[Array]) -> Array:
            inputs = {name: np.repeat(values[name], len(batches[0]), axis=0) for name in constants}
            outputs = graph.run_batch_stages(
                inputs | dict(zip(varied_inputs, batches, strict=True))
            )
            probabilities = self._policy.sum_malignant_classes(outputs[target])
            if not np.isfinite(probabilities).all():
                raise InputError("model output is not finite for some mixtures with the background")
            return probabilities

        return predict


def compute_exact_shap_values(value_function: ValueFunction, feature_count: int) -> Array:
    """Apply Shapley's formula over every coalition. shap agrees, but takes seconds to import."""
    coalitions = np.arange(1 << feature_count)[:, None]
    bits = 1 << np.arange(feature_count)
    masks = coalitions & bits > 0
    payoffs = value_function(masks)
    gains = payoffs[coalitions | bits] - payoffs[coalitions]  # 0 for a feature in the coalition
    weights = [1 / (feature_count * math.comb(feature_count - 1, n)) for n in range(feature_count)]
    return np.asarray(np.array([*weights, 0])[masks.sum(axis=1)] @ gains)


def estimate_shap_values(value_function: ValueFunction, feature_count: int) -> Array:
    """Estimate SHAP values from a sample of the coalitions, with shap's `KernelExplainer`."""
    from shap import KernelExplainer

    np.random.seed(0)  # so that a case's values do not depend on its position in the job
    explainer = KernelExplainer(
        lambda masks: value_function(masks > 0), np.zeros((1, feature_count))
    )
    # The default l1_reg would set all but ten values to zero.
    sample_count = _SAMPLED_COALITION_COUNT + 2 * feature_count
    return np.asarray(
        explainer.shap_values(np.ones(feature_count), nsamples=sample_count, l1_reg=False)
    )


def _compute_attribution(
    key: str, title: str, background: str, features: Sequence[str], value_function: ValueFunction
) -> Attribution:
    # Any error must be raised here: shap prints to stdout if its own first call fails.
    empty_and_full = np.array([[False], [True]]).repeat(len(features), axis=1)
    base, prediction = value_function(empty_and_full).tolist()
    is_exact = len(features) <= _MAX_EXACT_FEATURES
    compute_values = compute_exact_shap_values if is_exact else estimate_shap_values
    shap_values = compute_values(value_function, len(features)).tolist()
    return Attribution(
        file=f"{key}.svg",
        title=title,
        background=background,
        base=base,
        values=dict(zip(features, shap_values, strict=True)),
        prediction=prediction,
        exact=is_exact,
    )
