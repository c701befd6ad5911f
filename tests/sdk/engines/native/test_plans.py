"""Loading and running plans, with valid and invalid arguments."""

import gc

import numpy as np
import pytest

from bcsdk.engines import native
from bcsdk.engines.base import RuntimeOptions
from bcsdk.engines.native.compiler import compile_plan
from bcsdk.errors import BundleError
from bcsdk_kernels.network import Network
from support.networks import GraphBuilder, assert_close_outputs, run_reference

ARENA_WORDS_INDEX, CONSTANT_WORDS_INDEX = 3, 4  # in a plan's header


@pytest.fixture
def builder():
    builder = GraphBuilder((17, 5, 6))
    image = builder.add_depthwise(builder.add_convolution(builder.input, 9), pads=[1] * 4)
    builder.add("GlobalAveragePool", builder.add("MaxPool", image, kernel_shape=[2, 2]))
    return builder


@pytest.fixture
def words(builder):
    return np.frombuffer(compile_plan(builder.serialize(), int16=True), np.uint32).copy()


def test_compiled_file_runs_after_its_buffer_is_dropped(builder, tmp_path):
    graph, batch, options = builder.serialize(), builder.draw_batch(), RuntimeOptions(1)
    native.compile_graph(str(tmp_path / "plan"), graph, options)
    session = native.open_compiled(memoryview((tmp_path / "plan").read_bytes()), options)
    gc.collect()
    assert (session.input_type, session.shape) == (np.float32, builder.shape)
    assert_close_outputs(session.run(batch), run_reference(graph, batch))


def test_compilation_is_deterministic(builder, words, isa):
    assert compile_plan(builder.serialize(), int16=True) == words.tobytes()


def test_truncated_or_extended_plan_is_rejected(words):
    plan = words.tobytes()
    for size in (*range(200), len(plan) - 1, len(plan) + 4):
        with pytest.raises(BundleError, match="plan must"):
            native.open_compiled(memoryview((plan * 2)[:size]), RuntimeOptions(1))


def test_misaligned_or_strided_plan_is_rejected(words):
    with pytest.raises(ValueError, match="aligned"):
        Network(memoryview(b"\0" + words.tobytes())[1:])
    with pytest.raises(ValueError, match="contiguous"):
        Network(words.repeat(2)[::2])


def test_each_corrupted_word_is_rejected_or_runs(words, isa):
    run_count = rejected_count = 0
    for index, word in enumerate(words[: -int(words[CONSTANT_WORDS_INDEX])].tolist()):
        for replacement in {0, 1, 255, abs(word - 1), word + 1, word ^ 1 << 31, 2**32 - 1} - {word}:
            corrupted = words.copy()
            corrupted[index] = replacement
            try:
                network = Network(corrupted, 2)
            except ValueError:
                rejected_count += 1
                continue
            network.run(np.ones((2, *network.input_shape), network.input_dtype))
            run_count += 1
    assert min(run_count, rejected_count) > 500


def test_stated_arena_size_is_not_allocated(builder, words):
    words[ARENA_WORDS_INDEX] = 2**32 - 1
    networks = [Network(words) for _ in range(9000)]  # 16 GiB each would exhaust 47-bit addresses
    assert np.isfinite(networks[-1].run(builder.draw_batch())).all()


def test_changing_the_records_after_loading_has_no_effect(builder, words):
    network, batch = Network(words), builder.draw_batch()
    expected = network.run(batch)
    words[: -int(words[CONSTANT_WORDS_INDEX])] = 2**32 - 1
    np.testing.assert_array_equal(network.run(batch), expected)


def test_batch_may_be_strided_or_empty(builder, words):
    network, batch = Network(words), builder.draw_batch()
    np.testing.assert_array_equal(network.run(np.asfortranarray(batch)), network.run(batch))
    assert network.run(batch[:0])[0].shape == (0, 9, 1, 1)


def test_batch_of_another_shape_or_type_is_rejected(builder, words):
    batch = builder.draw_batch()
    for invalid in (batch[0], batch[..., 1:], batch.astype(float), batch.astype(">f4")):
        with pytest.raises(ValueError, match=r"shape \(17, 5, 6\) and dtype float32"):
            Network(words).run(invalid)


@pytest.mark.parametrize("thread_count", [-1, 0, 1025])
def test_invalid_thread_count_is_rejected(words, thread_count):
    with pytest.raises(ValueError, match="thread_count"):
        Network(words, thread_count)
