"""A batch goes through the early exits together, and each case gets the result it would alone."""

import numpy as np
import pytest

import bcsdk
from bcsdk.inputs.batch import CaseBatch
from bcsdk.inputs.prepared import GraphPartition


def assert_same_results(actual_results, expected_results):
    for actual, expected in zip(actual_results, expected_results, strict=True):
        assert actual.label == expected.label
        assert (actual.reasons, actual.error) == (expected.reasons, expected.error)
        assert actual.members == pytest.approx(expected.members, abs=1e-4)
        assert actual.probability == pytest.approx(expected.probability, abs=1e-4)


def test_batch_with_outliers_and_invalid_images_matches_single_cases(fast_bundle, held_out_images):
    model = bcsdk.load(fast_bundle, threads=1, profile="fast")
    noise = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    cases = [*held_out_images[:60], noise, b"junk", noise // 2, *held_out_images[60:]]
    results = model.predict_batch(model.parser.parse_cases(cases))
    assert_same_results(results, model.predict_many(cases))
    assert 3 < np.isnan(results.exit_indices).sum() < len(cases) / 2


def test_preprocessed_cases_run_under_both_profiles(fast_bundle, held_out_images):
    fast = bcsdk.load(fast_bundle, threads=1, profile="fast")
    exact = bcsdk.load(fast_bundle, threads=1, profile="exact")
    images = [bcsdk.read_image(path) for path in held_out_images[:40]]
    partition = GraphPartition(fast.manifest)
    prepared = map(exact.executor.exact_runner.graph.prepare_image, images)
    batch = CaseBatch.from_batches([partition.parse_case(values) for values in prepared])
    assert_same_results(fast.predict_batch(batch), fast.predict_many(images))
    assert list(fast.predict_batch(batch, exact=True)) == list(exact.predict_batch(batch))
