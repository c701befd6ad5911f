"""Random CNNs, against ONNX Runtime and against themselves."""

import functools
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from bcsdk.engines.native.compiler import compile_plan
from bcsdk.engines.native.plan import Kind
from bcsdk_kernels.network import Network
from support.networks import assert_close_outputs, create_program
from support.random_networks import create_large_network, create_random_network

SEEDS = range(120)
MULTIPLICATIONS_PER_THREAD = 8e6  # see kernels/native/src/network/executor.cpp

compile_once = functools.cache(compile_plan)
pytestmark = pytest.mark.parametrize("int16", [False, True], ids=["fp32", "int16"])


def assert_same_bits(actual_outputs, expected_outputs, message=""):
    for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
        assert actual.tobytes() == expected.tobytes(), message


def test_outputs_match_onnx_runtime(isa, int16):
    for seed in SEEDS:
        graph, batch, expected = create_random_network(seed)
        try:
            assert_close_outputs(Network(compile_once(graph, int16)).run(batch), expected, int16)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise


def test_case_is_independent_of_batch_and_of_earlier_runs(isa, int16):
    for seed in SEEDS:
        graph, batch, _ = create_random_network(seed)
        network = Network(compile_once(graph, int16))
        expected = [output[1] for output in network.run(batch)]
        # Kernels read whole vectors, so they also see other cases and what earlier runs left.
        others = np.full_like(batch, 255 if batch.dtype == np.uint8 else np.nan)
        mixed = network.run(np.concatenate([others, batch[1:2], others]))
        assert_same_bits([output[3] for output in mixed], expected, f"seed {seed}")
        assert_same_bits(network.run(batch[1:2]), expected, f"seed {seed}")


def test_nan_input_gives_nan_output(isa, int16):
    for seed in SEEDS:
        graph, batch, (_, expected) = create_random_network(seed)
        # A graph whose windows read only padding gives the same output for every case.
        if batch.dtype == np.float32 and np.ptp(expected, axis=0).any():
            _, probabilities = Network(compile_once(graph, int16)).run(batch * np.nan)
            assert np.isnan(probabilities).all(), f"seed {seed}"


def test_outputs_are_independent_of_thread_count(isa, int16):
    graph, batch, expected = create_large_network()
    plan = compile_once(graph, int16)
    network = Network(plan)
    multiply_count = sum(count for _, count, _ in network.profile(batch[:1]))
    assert multiply_count > 5 * MULTIPLICATIONS_PER_THREAD
    outputs = network.run(batch)
    assert_close_outputs(outputs, expected, int16)
    for thread_count in (2, 3, 5):
        assert_same_bits(Network(plan, thread_count).run(batch), outputs, f"{thread_count} threads")


def test_threads_share_a_batch_of_small_cases(isa, int16):
    shared_count = 0
    for seed in SEEDS[:60]:
        graph, batch, _ = create_random_network(seed)
        plan = compile_once(graph, int16)
        network = Network(plan)
        case_count = create_program(graph).input.shape[0]  # that run at once
        multiply_count = case_count * sum(count for _, count, _ in network.profile(batch[:1]))
        if multiply_count > 2 * MULTIPLICATIONS_PER_THREAD:
            batch = np.resize(batch, (case_count + 1, *batch.shape[1:]))
            assert_same_bits(Network(plan, 3).run(batch), network.run(batch), f"seed {seed}")
            shared_count += 1
    assert shared_count >= 3


def test_concurrent_calls_do_not_interfere(int16):
    graph, batch, _ = create_large_network()
    network = Network(compile_once(graph, int16), 2)
    cases = [batch[:1], batch[1:]]
    expected = [network.run(case) for case in cases]
    with ThreadPoolExecutor(4) as pool:
        for actual, outputs in zip(pool.map(network.run, cases * 2), expected * 2, strict=True):
            assert_same_bits(actual, outputs)


def test_seeds_reach_every_kernel_variant(int16):
    programs = [create_program(create_random_network(seed).graph, int16) for seed in SEEDS]
    variants = set()
    for layer in itertools.chain.from_iterable(program.layers for program in programs):
        if layer.kind in (Kind.CONVOLUTION, Kind.WINOGRAD) and layer.is_int16 != int16:
            continue
        source = layer.operands["input"]
        flags = {
            f"tile {layer.tile_size}": True,
            "groups": layer.group_count > 1,
            "deep": source.shape[-1] > 256,
            "streamed": source.buffer.is_streamed,
            "dilated": layer.windows[1].dilation > 1,
        } | dict.fromkeys(layer.operands, True)
        variants |= {(layer.kind, name) for name, is_set in flags.items() if is_set}
    expected = {
        Kind.CONVOLUTION: ("groups", "deep", "dilated", "second", "scale", "shift"),
        Kind.WINOGRAD: ("tile 2", "tile 4", "groups", "deep", "second"),
        Kind.DEPTHWISE: ("streamed", "deep", "dilated", "second"),
        Kind.POOL: ("scale", "shift"),
    }
    for kind, names in expected.items():
        assert [name for name in names if (kind, name) not in variants] == [], kind.name
