"""The fast profile's runner: an image tries each early exit, and then every member."""

import itertools
from collections.abc import Collection, Generator, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from bcsdk.bundle import EarlyExit
from bcsdk.engines.base import RuntimeOptions
from bcsdk.errors import BundleError, InputError
from bcsdk.inputs.batch import CaseBatch, ImageReference
from bcsdk.runtime.early_exit.balanced import BalancedRunner
from bcsdk.runtime.early_exit.criterion import ExitCriterion
from bcsdk.runtime.early_exit.downscaling import DownscaledDecoder
from bcsdk.runtime.pipeline import EXIT_INDEX, CaseGroup, ExactRunner, prepare_images
from bcsdk.runtime.results import ResultMetadata
from bcsdk.stages import Network, Stage
from bcsdk.stages.graph import StageGraph, StageValues, select_rows, select_stages
from bcsdk.types import Array

STUDENT = "student"
# Results report a member under a separate value name, which is absent if the member did not run.
_REPORTED_PREFIX = "reported "
_REPORTED_STUDENT = _REPORTED_PREFIX + STUDENT


@dataclass(frozen=True)
class CascadeLevel:
    """An early exit, with the stages between it and the previous one."""

    early_exit: EarlyExit
    graph: StageGraph
    aliased_outputs: dict[str, str]  # an exact output -> the identical output of `graph`
    criterion: ExitCriterion
    error_factors: Array
    skipped_outputs: frozenset[str]  # member values that depend on a network that has not run
    remaining_graph: StageGraph  # computes the exact result from the values at this level

    def compute_estimates(self, values: StageValues, case_count: int) -> Array:
        """Add this level's outputs to `values`, and return (cases, estimates, classes)."""
        self.graph.run_batch_stages(values)
        values.update({name: values[alias] for name, alias in self.aliased_outputs.items()})
        estimates = self.early_exit.estimates
        shapes = [np.shape(values.get(name, ())) for name in self.early_exit.value_names]
        expected = [(case_count, self.error_factors.shape[2])] * len(estimates) + [(case_count, 1)]
        if shapes != expected:
            raise BundleError(
                f"an exit's estimates and outlier score have the shapes {shapes}; "
                f"expected {expected}"
            )
        return np.stack([values[name] for name in estimates.values()], axis=1)


class _RemainingCases(NamedTuple):
    """Cases that took no exit."""

    level: CascadeLevel  # the last one that they reached
    rows: Array
    values: StageValues


class CascadeRunner:
    """Runs the fast profile. `base_runner` must use that profile's rule and operating point.

    A case that takes no exit gets the result of `base_runner`, which is exact or balanced. With
    `max_exit_count` it tries only the first exits, and yields no values for such a case.
    """

    def __init__(
        self, base_runner: ExactRunner, options: RuntimeOptions, max_exit_count: int | None = None
    ) -> None:
        self.base_runner = base_runner
        self._has_exact_fallback = max_exit_count is None
        self.manifest = manifest = base_runner.manifest
        self.policy = base_runner.policy
        self.extra_outputs: Collection[str] = ()
        fast = manifest.fast
        assert fast and manifest.inputs.image
        self._has_student = fast.student
        self._member_names = (*([STUDENT] if fast.student else []), *self.policy.decision.members)
        self.member_outputs = [_REPORTED_PREFIX + name for name in self._member_names]
        self.output_widths = {
            **base_runner.output_widths,
            **dict.fromkeys(self.member_outputs, len(manifest.classes)),
            EXIT_INDEX: 1,
        }
        self.decoder = DownscaledDecoder(
            manifest.stages,
            itertools.chain(self.policy.decision.value_names, *(e.value_names for e in fast.exits)),
            base_runner.build_stage,
            manifest.inputs.image,
            fast.downscale_levels,
        )
        self.levels = list(_build_levels(base_runner, fast.exits[:max_exit_count], options))
        # Beyond the last enabled exit, the approximations would run for no benefit.
        self._last_index = max((i for i, e in enumerate(fast.exits) if not e.disabled), default=0)

    def create_metadata(self, digest: str) -> ResultMetadata:
        """Describe this runner's results."""
        metadata = self.base_runner.create_metadata(digest)
        return replace(metadata, members=self._member_names, profile="fast", has_modalities=False)

    def run_batch(self, batch: CaseBatch, errors: dict[int, str]) -> Iterator[CaseGroup]:
        """Run the cases with an image through the exits, and the others exactly."""
        has_row = self.base_runner.get_row_mask(batch)
        prepared, downscaled = self.prepare_downscaled_images(batch, errors)
        for with_row in (False, True):
            if rows := [index for index in sorted(prepared) if has_row[index] == with_row]:
                table = batch.table[rows] if with_row and batch.table is not None else None
                values = _stack_values([prepared[index] for index in rows], table)
                remaining_groups = yield from self._try_exits(np.array(rows), values)
                for remaining in remaining_groups if self._has_exact_fallback else ():
                    yield from self._run_exact_stages(batch, remaining, downscaled, errors)
        if len(batch.images) < len(batch):
            excluded = errors | dict.fromkeys(batch.images, "")
            for group, values in self.base_runner.run_batch(replace(batch, images={}), excluded):
                yield group, self._add_reported_members(values)
            errors.update({i: error for i, error in excluded.items() if i not in batch.images})

    def compute_all_estimates(self, image: ImageReference) -> list[Array]:
        """Return every level's (estimates, classes) array for one image, without exiting."""
        values = _stack_values([self.decoder.decode_and_prepare(image)[0]], None)
        return [level.compute_estimates(values, 1)[0] for level in self.levels]

    def prepare_downscaled_images(
        self, batch: CaseBatch, errors: dict[int, str]
    ) -> tuple[dict[int, StageValues], list[int]]:
        """Run `prepare_images` with downscaling, and also return the indices that it applied to.

        The values of a downscaled image are valid only for the early exits.
        """
        prepared = {}
        downscaled = []
        full_resolution = []
        for index, image in batch.images.items():
            if image.prepared or image.box or index in errors or not self.decoder.can_downscale:
                full_resolution.append(index)
                continue
            try:
                reasons = list(batch.reasons.get(index, ()))
                prepared[index], decoded = self.decoder.decode_and_prepare(image, reasons=reasons)
                if reasons:
                    batch.reasons[index] = reasons
                if decoded.downscale_levels:
                    downscaled.append(index)
            except InputError as error:
                errors[index] = image.format_error(error)
        return prepared | self._prepare_full_resolution(batch, full_resolution, errors), downscaled

    def _prepare_full_resolution(
        self, batch: CaseBatch, indices: list[int], errors: dict[int, str]
    ) -> dict[int, StageValues]:
        subset = replace(batch, images={index: batch.images[index] for index in indices})
        return prepare_images(
            subset, self.manifest.inputs.image, errors, self.decoder.prepare_pixels
        )

    def _try_exits(
        self, rows: Array, values: StageValues
    ) -> Generator[CaseGroup, None, list[_RemainingCases]]:
        """Yield the cases that take an exit, and return the others."""
        remaining = []
        for index, level in enumerate(self.levels[: self._last_index + 1]):
            early_exit = level.early_exit
            estimates = level.compute_estimates(values, len(rows))
            decision = level.criterion.evaluate(
                values, estimates, level.error_factors, bool(early_exit.skipped)
            )
            if self._has_student and index == 0:
                values[_REPORTED_STUDENT] = decision.values[self.policy.decision.probabilities]
            is_inlier = values[early_exit.outlier_score][:, 0] <= 0
            takes_exit = is_inlier & decision.confident & (not early_exit.disabled)
            if takes_exit.any():
                outputs = self._add_reported_members(decision.values, level.skipped_outputs)
                outputs[EXIT_INDEX] = np.full((len(rows), 1), index)
                yield select_rows(rows, outputs | _get_student_output(values), takes_exit)
            continues = is_inlier & ~takes_exit & (index < self._last_index)
            if (needs_exact := ~(takes_exit | continues)).any():
                remaining.append(_RemainingCases(level, *select_rows(rows, values, needs_exact)))
            if not continues.any():
                break
            rows, values = select_rows(rows, values, continues)
        return remaining

    def _run_exact_stages(
        self,
        batch: CaseBatch,
        cases: _RemainingCases,
        downscaled: list[int],
        errors: dict[int, str],
    ) -> Iterator[CaseGroup]:
        """Continue from the last level, or decode again at full resolution if downscaled."""
        is_downscaled = np.array([index in downscaled for index in cases.rows.tolist()])
        if not is_downscaled.all():
            rows, values = select_rows(cases.rows, cases.values, ~is_downscaled)
            yield from self._finish_cases(
                rows, cases.level.remaining_graph.run_batch_stages(values)
            )
        indices = cases.rows[is_downscaled].tolist()
        if prepared := self._prepare_full_resolution(batch, indices, errors):
            rows, values = select_rows(cases.rows, cases.values, np.isin(cases.rows, [*prepared]))
            images = [prepared[index] for index in rows.tolist()]
            exact_values = self.base_runner.graph.run(values.get("table"), images)
            yield from self._finish_cases(rows, exact_values | _get_student_output(values))

    def _finish_cases(self, rows: Array, values: StageValues) -> Iterator[CaseGroup]:
        """Yield cases for which every member has run, after any recheck that they need."""
        base = self.base_runner
        groups = base.recheck_cases(rows, values) if isinstance(base, BalancedRunner) else None
        for group, final_values in groups or [(rows, values)]:
            yield group, self._add_reported_members(final_values)

    def _add_reported_members(
        self, values: StageValues, skipped_outputs: Collection[str] = ()
    ) -> StageValues:
        return values | {
            _REPORTED_PREFIX + member: values[output]
            for member, output in self.policy.decision.members.items()
            if output in values and output not in skipped_outputs
        }


def compute_error_factors(error_samples: Array) -> Array:
    """Convert errors in log space to multipliers: ones, then each error, then each inverse."""
    no_error = np.zeros((1, *error_samples.shape[1:]))
    return np.asarray(np.exp(np.concatenate([no_error, error_samples, -error_samples])))


def _build_levels(
    runner: ExactRunner, exits: Iterable[EarlyExit], options: RuntimeOptions
) -> Iterator[CascadeLevel]:
    stages = runner.manifest.stages
    class_count = len(runner.manifest.classes)
    outputs = runner.policy.decision.value_names
    exact_stages = select_stages(stages, outputs)
    provided = {name for stage in stages if stage.per_case for name in stage.outputs}
    for early_exit in exits:
        criterion = ExitCriterion(
            stages, runner.policy, [*early_exit.estimates], runner.build_stage
        )
        required = [*early_exit.value_names, *criterion.required_inputs]
        level_stages = select_stages(stages, required, provided)
        level_outputs = [name for stage in level_stages for name in stage.outputs]
        aliased_outputs = _find_aliased_outputs(level_stages, exact_stages, options)
        provided.update(aliased_outputs, level_outputs)
        samples = early_exit.error_samples
        if any(len(sample) != len(early_exit.estimates) * class_count for sample in samples):
            raise BundleError("an exit's errors must have a number for each estimate and class")
        yield CascadeLevel(
            early_exit,
            StageGraph(level_stages, level_outputs, runner.build_stage),
            aliased_outputs,
            criterion,
            compute_error_factors(np.reshape(samples, (len(samples), -1, class_count))),
            frozenset(
                n for n in runner.member_outputs if _depends_on(stages, n, early_exit.skipped)
            ),
            StageGraph(stages, outputs, runner.build_stage, provided),
        )


def _find_aliased_outputs(
    level_stages: list[Stage], exact_stages: list[Stage], options: RuntimeOptions
) -> dict[str, str]:
    """Map exact network outputs to those of an approximation that runs the same file in FP32.

    That happens on a CPU without bfloat16, where the alias saves running the network twice.
    """
    fp32_stages = {
        stage.file: stage
        for stage in level_stages
        if isinstance(stage, Network)
        and stage not in exact_stages
        and not (stage.bfloat16 and options.get_bfloat16_options(stage.file))
    }
    return {
        name: alias
        for stage in exact_stages
        if isinstance(stage, Network) and stage.file in fp32_stages
        for name, alias in zip(stage.outputs, fp32_stages[stage.file].outputs, strict=False)
    }


def _depends_on(stages: tuple[Stage, ...], output: str, sources: tuple[str, ...]) -> bool:
    return any(name in sources for s in select_stages(stages, [output]) for name in s.outputs)


def _stack_values(prepared: list[StageValues], table: Array | None) -> StageValues:
    values: StageValues = {name: [case[name] for case in prepared] for name in prepared[0]}
    return values if table is None else values | {"table": table}


def _get_student_output(values: StageValues) -> StageValues:
    return {name: values[name] for name in values.keys() & {_REPORTED_STUDENT}}
