"""The balanced profile's runner: the simplest cascade, with one exit after the INT16 networks."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bcsdk.bundle import Bundle, Manifest
from bcsdk.errors import Error
from bcsdk.inputs.batch import CaseBatch, ImageReference
from bcsdk.runtime.early_exit.criterion import ExitCriterion
from bcsdk.runtime.early_exit.margins import (
    MAX_PROBABILITY_ERROR,
    ErrorMargins,
    compute_log_odds_errors,
    compute_score_errors,
)
from bcsdk.runtime.early_exit.stability_table import StabilityTable
from bcsdk.runtime.pipeline import (
    EXIT_INDEX,
    CaseGroup,
    ExactRunner,
    prepare_images,
    select_dependent_stages,
    validate_output_shape,
)
from bcsdk.runtime.results import ResultMetadata
from bcsdk.stages import Network, Stage, StageBuilder
from bcsdk.stages.graph import StageGraph, StageValues, select_rows, select_stages
from bcsdk.types import Array

type _Networks = tuple[Stage, ...]


class BalancedRunner(ExactRunner):
    """Runs the stages of `exact_runner`, with the INT16 networks that `build_int16_stage` builds.

    If an error within the margins could change a case's result, its networks run again in FP32, one
    at a time, until no such error can.
    """

    def __init__(self, exact_runner: ExactRunner, build_int16_stage: StageBuilder) -> None:
        manifest = exact_runner.manifest
        super().__init__(
            manifest,
            select_precision(manifest, exact_runner.build_stage, build_int16_stage),
            exact_runner.rule,
            exact_runner.operating_point,
            exact_runner.extra_outputs,
        )
        self.exact_runner = exact_runner
        self.margins = margins = ErrorMargins(manifest, self.rule)
        self._criterion = ExitCriterion(
            manifest.stages, self.policy, [*margins.probabilities], self.build_stage
        )
        self._recheck_graphs = {n: self._build_recheck_graph(n) for n in margins.networks}
        self._error_factors: dict[_Networks, Array] = {}
        self._table = None
        if len(margins.probabilities) == 1 and len(manifest.classes) == 2 and not margins.has_steps:
            self._table = StabilityTable(self._criterion, *margins.probabilities.values())
        self._other_inputs = {*self._criterion.required_inputs} - self.policy.decision.flags.keys()
        self.output_widths = self.output_widths | {EXIT_INDEX: 1}

    def create_metadata(self, digest: str) -> ResultMetadata:
        """Describe this runner's results."""
        return replace(super().create_metadata(digest), profile="balanced")

    def run_batch(self, batch: CaseBatch, errors: dict[int, str]) -> Iterator[CaseGroup]:
        """Run the cases. One that has an image and needs no recheck has the exit index 0."""
        for rows, values in super().run_batch(batch, errors):
            if values.keys().isdisjoint(self.margins.sources):  # no network has run
                yield rows, values
            elif len(batch) == 1 and self._is_clearly_final(values):
                values[EXIT_INDEX] = np.zeros((1, 1))
                yield rows, values
            else:
                rows = np.arange(len(batch))[rows]
                values[EXIT_INDEX] = np.zeros((len(rows), 1))
                yield from self.recheck_cases(rows, values)

    def recheck_cases(
        self, rows: Array, values: StageValues
    ) -> Iterator[tuple[Array, StageValues]]:
        """Yield the values of the cases at `rows`, after the FP32 runs that each one needs."""
        margins = self.margins
        pending = tuple(margins.networks) if values.keys() >= margins.sources.keys() else ()
        while pending:
            is_final = self._find_stable_predictions(values, len(rows), pending)
            network = pending[0]
            for name, margin in margins.scores.items():
                if margins.sources[name] in pending:
                    is_clear = abs(values[name][:, 0]) > margin
                    if not is_clear.all():
                        is_final &= is_clear
                        network = margins.sources[name]
            if is_final.all():
                break
            if is_final.any():
                yield select_rows(rows, values, is_final)
                rows, values = select_rows(rows, values, ~is_final)
            values.pop(EXIT_INDEX, None)
            self._recheck_graphs[network].run_batch_stages(values)
            pending = tuple(other for other in pending if other is not network)
        yield rows, values

    def _is_clearly_final(self, values: StageValues) -> bool:
        """Return True if a lookup shows that a single case needs no recheck."""
        if self._table is None or not self._other_inputs.isdisjoint(values):
            return False
        (name,) = self.margins.probabilities
        return (
            values[name].shape == (1, 2)
            and self._table.is_stable(*values[name].tolist()[0])
            and all(abs(values[n].item(0)) > margin for n, margin in self.margins.scores.items())
        )

    def _find_stable_predictions(
        self, values: StageValues, case_count: int, pending: _Networks
    ) -> Array:
        """Return whether each case's result holds for any error of the `pending` networks."""
        if not self.margins.probabilities:
            return np.ones(case_count, bool)
        if (factors := self._error_factors.get(pending)) is None:
            factors = self._error_factors[pending] = self.margins.create_error_factors(pending)
        estimates = np.empty((case_count, *factors.shape[1:]))
        for index, name in enumerate(self.margins.probabilities):
            validate_output_shape(name, values[name], (case_count, factors.shape[2]))
            estimates[:, index] = values[name]
        return self._criterion.find_stable_cases(values, estimates, factors, MAX_PROBABILITY_ERROR)

    def _build_recheck_graph(self, network: Stage) -> StageGraph:
        """Build the graph that runs `network` in FP32, and then the stages that depend on it."""
        stages = select_stages(self.manifest.stages, self.output_widths)
        dependents = select_dependent_stages(stages, self.output_widths, network.outputs)[0]
        outputs = [name for stage in (network, *dependents) for name in stage.outputs]
        return StageGraph([network, *dependents], outputs, self.exact_runner.build_stage)


def select_precision(
    manifest: Manifest, build_fp32_stage: StageBuilder, build_int16_stage: StageBuilder
) -> StageBuilder:
    """Return a builder that selects INT16 for networks with margins, and for approximations."""
    margins = manifest.balanced.margins if manifest.balanced else {}
    outputs = [name for decision in manifest.decisions.values() for name in decision.value_names]
    fp32_files = {
        stage.file
        for stage in select_stages(manifest.stages, outputs)
        if isinstance(stage, Network) and stage.name not in margins
    }
    return lambda stage: (
        build_int16_stage(stage)
        if margins and isinstance(stage, Network) and stage.file not in fp32_files
        else build_fp32_stage(stage)
    )


def find_margin_failure(bundle: Bundle, runner: BalancedRunner) -> str | None:
    """Run the self-test images in both precisions, and describe the first error over its margin."""
    files = bundle.manifest.self_test_images
    if not files:
        return "balanced has no self-test images"
    prefix = "balanced fails its self-test on this device"
    errors: dict[int, str] = {}
    try:
        images = {index: ImageReference(bundle.read_file(file)) for index, file in enumerate(files)}
        batch = CaseBatch([None] * len(files), images=images)
        spec = bundle.manifest.inputs.image
        prepared = [*prepare_images(batch, spec, errors, runner.graph.prepare_image).values()]
        if errors:
            return f"{prefix}: {errors[min(errors)]}"
        actual, expected = (r.graph.run(None, prepared) for r in (runner, runner.exact_runner))
        for margins, compute_errors in (
            (runner.margins.probabilities, compute_log_odds_errors),
            (runner.margins.scores, compute_score_errors),
        ):
            for name, margin in margins.items():
                if not (largest := compute_errors(actual[name], expected[name]).max()) <= margin:
                    return f"{prefix}: {name} is off by {largest:.2g}; its margin is {margin:.2g}"
    except (Error, KeyError, ValueError) as error:  # the last two: a margin for an invalid value
        return f"{prefix}: {error}"
    return None
