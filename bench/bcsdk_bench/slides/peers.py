"""Configures the slide baselines for a bundle."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from onnxruntime.tools.onnx_model_utils import make_dim_param_fixed

from bcsdk.bundle import Bundle
from bcsdk.errors import UsageError
from bcsdk.runtime.model import Model
from bcsdk.slides.grid import TileGrid
from bcsdk.stages.graph import select_stages
from bcsdk_bench.baselines.engines import NETWORK_LOADERS, ConversionError
from bcsdk_bench.baselines.pipeline import BaselinePipeline, PipelineSpec
from bcsdk_bench.baselines.slide_pipelines import (
    WSINFER_BATCH_SIZE,
    BatchedBackend,
    SlideJob,
    get_graph_path,
    predict_tiles,
    prepare_optimized_pipeline,
    prepare_wsinfer_pipeline,
)
from bcsdk_bench.peers.model_files import export_pipeline
from bcsdk_export.synthetic import stained_tissue

_BATCH_SIZES = 1, 8, WSINFER_BATCH_SIZE
_TRIAL_TILE_COUNT = 64
_TRIAL_ROUND_COUNT = 4

type _TileReader = Callable[[], dict[tuple[int, int], float]]


def create_peer_candidates(
    model: Model,
    bundle_path: str,
    slide_path: str,
    grid: TileGrid,
    directory: Path,
    is_generated: bool,
) -> Iterator[tuple[str, Callable[[], Callable[[], object]], _TileReader]]:
    """Yield the fields of each peer's `Candidate`. Their files are written to `directory`."""
    spec = _export_classifier(model, bundle_path, directory)
    thread_count = model.options.threads
    csv_path = directory / "peer.csv"
    lengths = grid.tile_side, grid.stride, grid.input_side
    job = SlideJob(slide_path, str(csv_path), grid.level.number, *lengths, thread_count)

    def read_tiles() -> dict[tuple[int, int], float]:
        rows = np.loadtxt(csv_path, delimiter=",", ndmin=2)
        probabilities = rows[:, 2:][:, model.policy.malignant_indices].sum(axis=1)
        return {
            (int(x), int(y)): float(p) for (x, y), p in zip(rows[:, :2], probabilities, strict=True)
        }

    yield "WSInfer's way", functools.partial(prepare_wsinfer_pipeline, spec, job), read_tiles
    backend = _select_backend(spec, grid.input_side)
    backend = replace(backend, thread_count=thread_count, concurrency=thread_count)
    readers = {"OpenSlide": False} | ({"libjpeg-turbo": True} if is_generated else {})
    for reader, is_direct in readers.items():
        name = f"best stack ({reader}, {backend.engine}, batch {backend.batch_size})"
        prepare = functools.partial(prepare_optimized_pipeline, spec, job, backend, is_direct)
        yield name, prepare, read_tiles


def _export_classifier(model: Model, bundle_path: str, directory: Path) -> PipelineSpec:
    """Export only the stages that compute the probabilities: the peers detect no outliers."""
    spec = export_pipeline(model, bundle_path, directory, {})
    names = {stage.name for stage in select_stages(model.manifest.stages, [spec.output_name])}
    spec = replace(spec, stages=[stage for stage in spec.stages if stage.name in names])
    if not spec.color or any(stage.kind == "forest" for stage in spec.stages):
        raise UsageError("--peers takes slides only with a bundle of color networks, without trees")
    networks = [stage for stage in spec.stages if stage.kind == "network"]
    with Bundle(bundle_path) as bundle:
        for stage, batch_size in itertools.product(networks, _BATCH_SIZES):
            graph = onnx.load_from_string(bundle.read_file(stage.file))
            if name := graph.graph.input[0].type.tensor_type.shape.dim[0].dim_param:
                make_dim_param_fixed(graph.graph, name, batch_size)
            onnx.save(graph, get_graph_path(stage, batch_size))
    return spec


def _select_backend(spec: PipelineSpec, tile_size: int) -> BatchedBackend:
    """Return the engine and batch size that are fastest on one thread."""
    tiles = [stained_tissue(tile_size, tile_size, 0)] * _TRIAL_TILE_COUNT
    backends = []
    pipelines = []
    for engine, batch_size in itertools.product(NETWORK_LOADERS, _BATCH_SIZES):
        backend = BatchedBackend(1, engine=engine, batch_size=batch_size)
        with contextlib.suppress(ConversionError):
            pipelines.append(BaselinePipeline(spec, backend))
            backends.append(backend)
    seconds = np.empty((_TRIAL_ROUND_COUNT, len(backends)))
    for round_index, index in np.ndindex(seconds.shape):
        start = time.process_time()
        predict_tiles(pipelines[index], tiles)
        seconds[round_index, index] = time.process_time() - start
    return backends[seconds.min(axis=0).argmin()]
