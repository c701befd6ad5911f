"""Random and corrupted plans under the sanitizers, and on NEON under qemu."""

import numpy as np
import pytest

from bcsdk.engines.native.compiler import compile_plan
from support.compiled import BUILD_DIRECTORY, EMULATORS, run_checked
from support.networks import assert_close_outputs, run_reference
from support.operator_graphs import OPERATOR_GRAPHS, create_operator_builder
from support.random_networks import RandomNetwork, create_large_network, create_random_network

SEEDS = range(40)
# Larger graphs run too slowly to be emulated, or to be repeated.
MAX_EMULATED_GRAPH_BYTES = 100_000
MAX_CORRUPTED_GRAPH_BYTES = 20_000


@pytest.fixture(scope="module")
def plans(tmp_path_factory):
    """Write plans and inputs for kernels/native/tests/network.cpp, and list them."""
    networks = [*map(create_random_network, SEEDS), create_large_network()]
    jobs = [(network, int16) for network in networks for int16 in (False, True)]
    for builder in map(create_operator_builder, OPERATOR_GRAPHS):
        graph, batch = builder.serialize(), builder.draw_batch()
        jobs.append((RandomNetwork(graph, batch, run_reference(graph, batch)), False))
    directory = tmp_path_factory.mktemp("plans")
    stems = [directory / str(index) for index in range(len(jobs))]
    for stem, (network, int16) in zip(stems, jobs, strict=True):
        stem.with_suffix(".plan").write_bytes(compile_plan(network.graph, int16))
        stem.with_suffix(".input").write_bytes(network.batch.tobytes())
    return dict(zip(stems, jobs, strict=True))


def select_plans(plans, max_graph_bytes):
    return {stem: job for stem, job in plans.items() if len(job[0].graph) < max_graph_bytes}


def get_driver_command(target):
    if not (program := BUILD_DIRECTORY / target / "kernels/native/network").exists():
        pytest.skip(f"`make {target}` has not run")
    return [*EMULATORS[target], program]


@pytest.mark.parametrize("target", ["sanitize", "aarch64"])
def test_outputs_match_onnx_runtime(plans, target):
    if target == "aarch64":
        plans = select_plans(plans, MAX_EMULATED_GRAPH_BYTES)
    run_checked(*get_driver_command(target), "run", *plans)
    for stem, (network, int16) in plans.items():
        paths = [
            p for p in stem.parent.glob(f"{stem.name}.*") if p.suffix not in (".plan", ".input")
        ]
        assert paths  # one for each instruction set
        expected = network.expected_outputs
        ends = np.cumsum([output.size for output in expected])
        for path in paths:
            parts = np.split(np.fromfile(path, np.float32), ends[:-1])
            path.unlink()
            actual = [part.reshape(e.shape) for part, e in zip(parts, expected, strict=True)]
            assert_close_outputs(actual, expected, int16)


@pytest.mark.parametrize(("target", "copy_count"), [("sanitize", 10), ("aarch64", 5)])
def test_corrupted_plans_are_rejected_or_stay_in_bounds(plans, target, copy_count):
    stems = select_plans(plans, MAX_CORRUPTED_GRAPH_BYTES)
    output = run_checked(*get_driver_command(target), "corrupt", copy_count, *stems)
    assert int(output) > len(stems) * copy_count / 20  # copies that passed validation and ran
