"""The time that the native engine spends in each kind of layer, against the CPU's peak rate."""

import contextlib
import time
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from bcsdk.bundle import Bundle
from bcsdk.engines.base import UnsupportedGraphError
from bcsdk.engines.native.compiler import compile_plan
from bcsdk.runtime.model import Model
from bcsdk.stages.graph import select_stages
from bcsdk.stages.models import Network as NetworkStage
from bcsdk_bench.measurement.peak import get_precision_name, measure_peak_rate
from bcsdk_kernels.network import Network

_MIN_RUN_COUNT = 3


@dataclass(frozen=True)
class LayerTime:
    """All layers of one kind in one network, on one thread. The field names are JSON keys."""

    network: str
    precision: str
    kind: str
    layer_count: int
    seconds: float
    multiply_count: float
    peak_fraction: float  # the rate of multiplications, over the peak rate of `precision`


def measure_layers(model: Model, bundle_path: str, duration_seconds: float) -> list[LayerTime]:
    """Profile each image network of the model's rule that the native engine supports."""
    stages = select_stages(model.manifest.stages, model.policy.decision.value_names)
    network_stages = [stage for stage in stages if isinstance(stage, NetworkStage)]
    layer_times = []
    with Bundle(bundle_path) as bundle:
        for stage in network_stages:
            int16 = model.profile != "exact" and bool(model.options.get_int16_options(stage.file))
            with contextlib.suppress(UnsupportedGraphError):
                network = Network(compile_plan(bundle.read_file(stage.file), int16))
                if len(network.input_shape) > 1:
                    seconds = duration_seconds / len(network_stages)
                    layer_times += _profile_network(stage.name, network, int16, seconds)
    return layer_times


def create_random_case(network: Network) -> np.ndarray:
    """Return a batch of one case of noise. A layer's time does not depend on its values."""
    levels = np.random.default_rng(0).integers(0, 256, (1, *network.input_shape))
    return levels.astype(network.input_dtype)


def _profile_network(
    name: str, network: Network, int16: bool, duration_seconds: float
) -> list[LayerTime]:
    """Take each layer's minimum time, because the peak rate is also the best of several runs."""
    batch = create_random_case(network)
    deadline = time.perf_counter() + duration_seconds
    runs: list[list[tuple[str, float, float]]] = []
    while len(runs) < _MIN_RUN_COUNT or time.perf_counter() < deadline:
        runs.append(network.profile(batch))
    layers_by_kind = defaultdict(list)
    for samples in zip(*runs, strict=True):
        kind, multiply_count, seconds = min(samples)
        layers_by_kind[kind].append((multiply_count, seconds))
    layer_times = []
    for kind, layers in layers_by_kind.items():
        multiply_count, seconds = map(sum, zip(*layers, strict=True))
        fraction = multiply_count and multiply_count / seconds / measure_peak_rate(int16)
        precision = get_precision_name(int16)
        layer_times.append(
            LayerTime(name, precision, kind, len(layers), seconds, multiply_count, fraction)
        )
    return sorted(layer_times, key=lambda layer_time: -layer_time.seconds)
