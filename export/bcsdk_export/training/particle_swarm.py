"""Particle swarm optimization over the fields of a struct of hyperparameters."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from msgspec import Meta
from msgspec.structs import asdict, replace
from pymoo.algorithms.soo.nonconvex.pso import PSO
from pymoo.config import Config as PymooConfig
from pymoo.core.problem import Problem
from pymoo.core.termination import NoTermination
from scipy.stats import qmc

from bcsdk.types import Array, StrictStruct
from bcsdk_export.common.checkpoints import CheckpointStore
from bcsdk_export.common.config import NonNegativeFloat, PositiveInt, to_config_dict
from bcsdk_export.common.progress import track_progress

_MIN_LOG_SCALE_RATIO = 10  # a range with at least this high / low is searched on a log scale

PymooConfig.warnings["not_compiled"] = False  # pymoo prints this warning to stdout


class FitnessWeights(StrictStruct, frozen=True, kw_only=True):
    """The weights of a mean of four metrics, with malignant as the positive class."""

    accuracy: NonNegativeFloat = 1.0
    precision: NonNegativeFloat = 1.0
    recall: NonNegativeFloat = 1.0
    f1: NonNegativeFloat = 1.0

    def __post_init__(self) -> None:
        if not 0 < sum(asdict(self).values()) < math.inf:
            raise ValueError("the weights must be finite, and at least one above 0")

    def compute_fitness(self, actual: Array, predicted: Array) -> float:
        """Return the weighted mean for two boolean arrays."""
        true_positives = np.sum(actual & predicted)
        metrics = [
            np.mean(actual == predicted),
            true_positives / max(predicted.sum(), 1),
            true_positives / actual.sum(),
            2 * true_positives / (predicted.sum() + actual.sum()),
        ]
        weights = self.accuracy, self.precision, self.recall, self.f1
        return float(np.average(metrics, weights=weights))


class SwarmConfig(StrictStruct, frozen=True, kw_only=True):
    """The `[swarm]` table. The default coefficients are Clerc and Kennedy's, which converge."""

    particles: Annotated[int, Meta(ge=2, le=1000)] = 5
    iterations: Annotated[int, Meta(ge=0, le=10_000)] = 4  # 0 disables the search
    budget: PositiveInt | None = None  # the maximum number of evaluations
    inertia: NonNegativeFloat = 0.7298
    cognitive: NonNegativeFloat = 1.4962
    social: NonNegativeFloat = 1.4962
    fitness: FitnessWeights = FitnessWeights()


@dataclass(frozen=True)
class SearchSpace[S: StrictStruct]:
    """Maps the unit cube to the values from `low` to `high`. Equal bounds fix a field."""

    start: S
    low: S
    high: S

    def __post_init__(self) -> None:
        for name, start in asdict(self.start).items():
            low, high = self._get_bounds(name)
            if not low <= start <= high < math.inf:
                raise ValueError(
                    f"start.{name} must lie from low {low} to high {high}; got {start}"
                )

    @property
    def free_fields(self) -> list[str]:
        """The names of the fields that are searched, one per dimension."""
        return [name for name, low in asdict(self.low).items() if low < getattr(self.high, name)]

    def decode_point(self, point: Array) -> S:
        """Return the hyperparameters at `point`."""
        values = {}
        for name, coordinate in zip(self.free_fields, point.tolist(), strict=True):
            low, high = self._get_bounds(name)
            if self._is_log_scale(name):
                value = low * (high / low) ** coordinate
            else:
                value = low + (high - low) * coordinate
            value = round(value) if isinstance(low, int) else float(f"{value:.4g}")
            values[name] = min(max(value, low), high)
        return replace(self.start, **values)

    def encode_start(self) -> Array:
        """Return the point of `start`."""
        coordinates = []
        for name in self.free_fields:
            values = np.array([getattr(self.start, name), *self._get_bounds(name)])
            start, low, high = np.log(values) if self._is_log_scale(name) else values
            coordinates.append((start - low) / (high - low))
        return np.array(coordinates)

    def _get_bounds(self, name: str) -> tuple[Any, Any]:
        return getattr(self.low, name), getattr(self.high, name)

    def _is_log_scale(self, name: str) -> bool:
        return bool(0 < _MIN_LOG_SCALE_RATIO * getattr(self.low, name) <= getattr(self.high, name))


@dataclass(frozen=True)
class SearchResult[S: StrictStruct]:
    """The best hyperparameters, and the fitness of each evaluation, the first being `start`."""

    best: S
    scores: list[float]

    def to_metadata(self, particle_count: int) -> dict[str, Any]:
        """Return the model card's entry. Its curve is the best fitness after each iteration."""
        ends = range(particle_count, len(self.scores) + particle_count, particle_count)
        return {
            "best": to_config_dict(self.best),
            "evaluations": len(self.scores),
            "start_fitness": round(self.scores[0], 4) if self.scores else None,
            "fitness_curve": [round(max(self.scores[:end]), 4) for end in ends],
        }


def run_search[S: StrictStruct](
    compute_fitness: Callable[[S], float],
    space: SearchSpace[S],
    config: SwarmConfig,
    seed: int,
    checkpoints: CheckpointStore,
    name: str,
) -> SearchResult[S]:
    """Maximize `compute_fitness`. The result is never worse than `space.start`.

    Each fitness is checkpointed. The particles' positions depend only on those and on `seed`, so
    an interrupted search replays them and then continues as an uninterrupted one would.
    """
    evaluation_count = min(config.particles * config.iterations, config.budget or math.inf)
    dimension_count = len(space.free_fields)
    if not evaluation_count or not dimension_count:
        return SearchResult(space.start, [])
    points = qmc.LatinHypercube(dimension_count, rng=seed).random(config.particles - 1)
    algorithm = PSO(
        config.particles,
        np.vstack([space.encode_start(), points]),
        config.inertia,
        config.cognitive,
        config.social,
        adaptive=False,  # so that the model card records the coefficients that were used
        pertube_best=False,
    )
    problem = Problem(n_var=dimension_count, xl=0.0, xu=1.0)
    algorithm.setup(problem, termination=NoTermination(), seed=seed)
    candidates: list[S] = []
    scores: list[float] = []
    for index in track_progress(range(int(evaluation_count)), f"search, {name}"):
        particle = index % config.particles
        if not particle:
            population = algorithm.ask()
        candidates.append(space.decode_point(population[particle].X) if index else space.start)
        compute = functools.partial(compute_fitness, candidates[-1])
        scores.append(checkpoints.get_or_compute(f"{name}-{index}", compute))
        if particle == config.particles - 1:
            population.set("F", -np.array(scores[-config.particles :])[:, None])
            algorithm.tell(population)
    return SearchResult(candidates[np.argmax(scores)], scores)
