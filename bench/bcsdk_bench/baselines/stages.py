"""The baseline stages that process a batch, and the builder of every stage kind."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bcsdk_bench.baselines import preprocessing
from bcsdk_bench.baselines.backend import Array, Backend, StageFunction, StageSpec
from bcsdk_bench.baselines.fusion import fuse_with_numpy


def to_batch(cases: Any) -> Array:
    """Return rows unchanged, and images as one (N, H, W, C) array."""
    batch = cases[0][None] if isinstance(cases, list) and len(cases) == 1 else np.asarray(cases)
    return batch[..., None] if batch.ndim == 3 else batch


def _build_network(stage: StageSpec, backend: Backend) -> StageFunction:
    run_network = backend.build_network(stage)
    output_count = len(stage.outputs)

    def compute_outputs(cases: Any) -> Sequence[Array]:
        if not stage.tiled:
            return run_network(to_batch(cases))
        outputs = zip(
            *(run_network(to_batch(tiles))[:output_count] for tiles in cases), strict=True
        )
        return [np.array([tiles.mean(axis=0) for tiles in output]) for output in outputs]

    return lambda cases: compute_outputs(cases)[0 if output_count == 1 else slice(output_count)]


def _build_fuse(stage: StageSpec, backend: Backend) -> StageFunction:
    names = [name for name in ("weights", "bias", "f1") if getattr(stage, name)]
    parameters = {"bias": np.zeros(1)} | {name: np.array(getattr(stage, name)) for name in names}

    def fuse_members(*members: Array | None) -> Array:
        shape = next(member.shape for member in members if member is not None)
        arrays = [np.full(shape, np.nan) if member is None else member for member in members]
        probabilities = np.maximum(np.stack(arrays, axis=1, dtype=np.float64), stage.floor)
        return fuse_with_numpy(probabilities, stage.rule, parameters)

    return fuse_members


def _build_recode(stage: StageSpec, backend: Backend) -> StageFunction:
    def recode_values(rows: Array) -> Array:
        rows = rows.astype(np.float64)
        for column, values in stage.categories:
            matches = rows[:, column, None] == np.array(values)
            rows[:, column] = np.where(matches.any(axis=1), matches.argmax(axis=1), np.nan)
        if stage.missing is not None:
            rows[rows.astype(np.float32) == np.float32(stage.missing)] = np.nan
        return rows

    return recode_values


def _build_sinkhorn(stage: StageSpec, backend: Backend) -> StageFunction:
    cost = stage.cost
    error_costs = np.array([[0, cost["false_positive"]], [cost["false_negative"], 0]])
    odds = stage.image_prior / (1 - stage.image_prior) / (stage.risk_prior / (1 - stage.risk_prior))

    def fuse_modalities(image: Array | None, risk: Array | None) -> Array | None:
        if image is None or risk is None:
            return image if risk is None else risk
        p = image[:, 1].astype(float)
        q = odds * risk[:, 1] / (odds * risk[:, 1] + risk[:, 0])
        blend = cost["blend"]
        if blend == "confidence":
            confidence = np.abs(2 * p - 1)
            blend = (confidence / (confidence + np.abs(2 * q - 1) + 1e-8))[:, None, None]
        differences = np.stack([1 - p, p], 1)[:, :, None] - np.stack([1 - q, q], 1)[:, None]
        costs = blend * differences**2 + (1 - blend) * error_costs
        mass_up, mass_down = backend.solve_transport(p, q, costs, cost["reg"])
        fused = p + stage.up * mass_up - stage.down * mass_down
        return np.stack([1 - fused, fused], axis=1)

    return fuse_modalities


def _build_feature_outlier(stage: StageSpec, backend: Backend) -> StageFunction:
    tables = np.array(np.load(f"{stage.path_stem}.npy"), ndmin=3)
    subspaces = [np.split(table, [1, 2]) for table in tables]

    def compute_outlier_score(features: Array) -> Any:
        squared_distances = []
        for center, scale, directions in subspaces:
            offsets = (features - center) * scale
            projected = offsets @ directions.T
            squared_distances.append(np.vecdot(offsets, offsets) - np.vecdot(projected, projected))
        return np.max(squared_distances, axis=0)[:, None] - 1

    return compute_outlier_score


def _build_histology_outlier(stage: StageSpec, backend: Backend) -> StageFunction:
    record = np.load(f"{stage.path_stem}.npy")
    center, scale, directions = np.split(record["subspace"], [1, 2])

    def compute_outlier_score(features: Array, colors: Sequence[Array]) -> Any:
        offsets = (features - center) * scale
        total = np.square(offsets).sum(axis=1) - np.square(offsets @ directions.T).sum(axis=1)
        for name, rows in (("early", features), ("color", colors), ("magnification", features)):
            mean, projection = np.split(record[name], [1])
            projected = (np.asarray(rows)[:, : mean.size] - mean) @ projection.T
            total += np.vecdot(projected, projected)
        return total[:, None] - 1

    return compute_outlier_score


def _build_linear_estimator(stage: StageSpec, backend: Backend) -> StageFunction:
    coefficients = np.load(f"{stage.path_stem}.npy")
    first_log_index = len(stage.inputs) - stage.logs

    def estimate_outputs(*inputs: Array) -> Any:
        log_inputs = (np.log(values.clip(1e-7)) for values in inputs[first_log_index:])
        rows = np.hstack([*inputs[:first_log_index], *log_inputs])
        logits = np.array(
            np.hsplit(rows @ coefficients[:-1] + coefficients[-1], len(stage.outputs))
        )
        outputs = np.exp(logits - np.logaddexp.reduce(logits, axis=2, keepdims=True))
        return outputs if len(outputs) > 1 else outputs[0]

    return estimate_outputs


STAGE_BUILDERS: dict[str, Callable[[StageSpec, Backend], StageFunction]] = {
    "breast": preprocessing.build_breast_crop,
    "clahe": lambda stage, backend: (
        lambda image: backend.apply_clahe(image, stage.clip_limit, stage.grid)
    ),
    "color_statistics": preprocessing.build_color_statistics,
    "distance": _build_feature_outlier,
    "estimate": _build_linear_estimator,
    "forest": lambda stage, backend: backend.build_forest(stage),
    "fuse": _build_fuse,
    "gaussian": lambda stage, backend: lambda image: backend.apply_gaussian(image, stage.sigma),
    "histology_distance": _build_histology_outlier,
    "join": lambda stage, backend: lambda *inputs: np.hstack(inputs),
    "lbp_histogram": preprocessing.build_lbp_histogram,
    "macenko": preprocessing.build_macenko,
    "median": lambda stage, backend: lambda image: backend.apply_median(image, stage.radius),
    "morphology": preprocessing.build_morphology,
    "network": _build_network,
    "odd_size": preprocessing.build_size_outlier,
    "odd_stain": lambda stage, backend: lambda image: np.zeros(1),  # baselines skip this check
    "pillow_resize": preprocessing.build_pillow_resize,
    "recode": _build_recode,
    "resize": preprocessing.build_resize,
    "select": lambda stage, backend: lambda rows: np.take(rows, stage.columns, axis=1),
    "sinkhorn": _build_sinkhorn,
    "stretch": lambda stage, backend: backend.stretch_contrast,
    "tile_grid": preprocessing.build_tile_grid,
    "tiles": preprocessing.build_tiles,
    "tissue_mask": preprocessing.build_tissue_mask,
}
