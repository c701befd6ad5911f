"""The GPU baseline: PyTorch in FP16 and channels-last layout, replayed from CUDA graphs."""

import functools
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from bcsdk_bench.baselines.backend import Array, NetworkFunction, StageSpec
from bcsdk_bench.baselines.optimized_backend import OptimizedBackend

MAX_BATCH_SIZE = 32
_WARM_UP_RUN_COUNT = 3  # cuDNN selects its algorithms before the capture
_gpu_lock = threading.Lock()  # all networks use one stream, and captures must not overlap


@dataclass(frozen=True)
class CudaBackend(OptimizedBackend):
    """The optimized baseline, with its PyTorch networks on the GPU."""

    def build_network(self, stage: StageSpec) -> NetworkFunction:
        if stage.library != "PyTorch":
            return super().build_network(stage)
        return _GraphedNetwork(f"{stage.path_stem}.pt").run


class _CapturedGraph(NamedTuple):
    graph: Any
    pixels: torch.Tensor
    outputs: Sequence[torch.Tensor]


class _GraphedNetwork:
    """A network with one CUDA graph for each batch size that is a power of two."""

    def __init__(self, path: str) -> None:
        self._network = torch.load(path, weights_only=False)
        self._network.to("cuda", memory_format=torch.channels_last)
        for module in self._network.modules():
            if isinstance(module, torch.nn.Conv2d):  # otherwise each replay casts the weights
                module.half()
        self._graphs: dict[tuple[int, ...], _CapturedGraph] = {}  # by input shape
        self._memory_pool = torch.cuda.graph_pool_handle()

    def run(self, batch: Array) -> Sequence[Array]:
        chunks = torch.split(torch.tensor(batch).pin_memory(), MAX_BATCH_SIZE)
        outputs = zip(*map(self._run_chunk, chunks), strict=True)
        return [np.concatenate(parts) for parts in outputs]

    def _run_chunk(self, pixels: torch.Tensor) -> list[Array]:
        case_count = len(pixels)
        shape = (1 << (case_count - 1).bit_length(), *pixels.shape[1:])
        with _gpu_lock:
            if shape not in self._graphs:
                self._graphs[shape] = self._capture_graph(shape)
            captured = self._graphs[shape]
            captured.pixels[:case_count].copy_(pixels, non_blocking=True)
            captured.graph.replay()
            return [output[:case_count].float().cpu().numpy() for output in captured.outputs]

    def _capture_graph(self, shape: tuple[int, ...]) -> _CapturedGraph:
        pixels = torch.zeros(shape, dtype=torch.uint8, device="cuda")
        run_network = functools.partial(self._network, pixels)
        graph = torch.cuda.CUDAGraph()
        with (
            torch.no_grad(),
            torch.backends.cudnn.flags(enabled=True, benchmark=True),
            torch.autocast("cuda", torch.float16, cache_enabled=False),
        ):
            for _ in range(_WARM_UP_RUN_COUNT):
                run_network()
            # Other threads may allocate pinned memory during the capture.
            with torch.cuda.graph(graph, self._memory_pool, capture_error_mode="thread_local"):
                outputs = run_network()
        return _CapturedGraph(graph, pixels, outputs)
