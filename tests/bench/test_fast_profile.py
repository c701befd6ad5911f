"""Benchmarks of bundles with early exits, and of students."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

import bcsdk
from bcsdk.bundle.archive import Bundle
from bcsdk.bundle.writer import write_bundle
from bcsdk.loading import LoadOptions
from bcsdk_bench.measurement.process import ProcessMeasurement
from bcsdk_bench.peers.candidates import ComparisonSettings
from bcsdk_bench.peers.comparison import compare_with_peers
from bcsdk_bench.peers.scores import Candidate, Measure
from bcsdk_bench.scenarios.target import open_target
from bcsdk_bench.suite.html_report import render_html_report
from bcsdk_bench.suite.limits import PerformanceLimits
from bcsdk_bench.suite.runner import benchmark_bundle


def copy_as_ensemble(source_path, output_path, name_suffix=""):
    """Copy a bundle with the recipe mammo-stack in its card, which selects the targets."""
    with Bundle(source_path) as bundle, open(output_path, "wb") as file:
        manifest = bundle.manifest
        card = replace(manifest.card, training=manifest.card.training | {"recipe": "mammo-stack"})
        manifest = replace(manifest, name=manifest.name + name_suffix, card=card)
        write_bundle(file, manifest, {name: bundle.read_file(name) for name in manifest.files})
    return str(output_path)


def predict_exit_indices(bundle_path, image_paths):
    model = bcsdk.load(bundle_path, profile="fast")
    return model.predict_batch(model.parser.parse_cases(image_paths)).exit_indices


def compare_bundle(
    bundle_path, image_paths, teacher_path=None, measure_processes=None, profile="fast"
):
    """Compare on all of `image_paths`. No subprocess starts."""
    settings = ComparisonSettings(
        duration_fraction=1e4,
        max_round_count=1,
        measure_processes=measure_processes
        or (lambda commands, _: dict.fromkeys(commands, ProcessMeasurement(1, 1, 1))),
    )
    inputs = list(map(str, image_paths))
    with open_target(
        bundle_path, inputs, LoadOptions(threads=1, profile=profile), 0.1, ["int8"]
    ) as target:
        return compare_with_peers(target, teacher_path, settings)


def test_fast_profile_is_compared_on_every_image(fast_bundle, held_out_images, tmp_path):
    bundle_path = copy_as_ensemble(fast_bundle, tmp_path / "fast.bcsdk")
    report = compare_bundle(bundle_path, held_out_images[:160])
    exit_count = sum(bcsdk.load(fast_bundle).manifest.card.training["gate"]["exits"])
    assert 0 < exit_count < 160
    assert f"over 160 images, of which {exit_count} took an early exit" in " ".join(report.notes)
    assert "INT8 was not evaluated, because --skip includes int8." in report.notes
    targets = {score.measure: score.target_ratio for score in report.scores if score.target_ratio}
    assert targets == {
        Measure.LATENCY: 3,
        Measure.THROUGHPUT: 3,
        Measure.COLD_START: 2,
        Measure.COLD_START_NO_EXIT: 2,
    }


def test_cold_starts_use_one_image_with_and_one_without_early_exit(fast_bundle, held_out_images):
    misses_exits = np.isnan(predict_exit_indices(fast_bundle, held_out_images))
    early_path, late_path = (
        str(held_out_images[np.flatnonzero(mask)[0]]) for mask in (~misses_exits, misses_exits)
    )
    seconds_by_path = {early_path: 1, late_path: 2}

    def measure_by_image(commands, _):
        runs = {}
        for key, argv in commands.items():
            if key is Candidate.BCSDK:
                (path,) = seconds_by_path.keys() & argv
            else:
                path = pickle.loads(Path(argv[-1]).read_bytes())[-1].path
            runs[key] = ProcessMeasurement(seconds_by_path[path], 3, 10 * seconds_by_path[path])
        return runs

    report = compare_bundle(str(fast_bundle), seconds_by_path, measure_processes=measure_by_image)
    values = {score.measure: (score.bcsdk_value, score.peer_value) for score in report.scores}
    assert values[Measure.COLD_START] == (1, 1)
    assert values[Measure.COLD_START_NO_EXIT] == (2, 2)
    assert values[Measure.MEMORY] == (10, 10)
    assert values[Measure.MEMORY_NO_EXIT] == (20, 20)


def test_student_is_compared_only_with_its_teacher(exact_bundle, held_out_images, tmp_path):
    teacher_path = copy_as_ensemble(exact_bundle, tmp_path / "teacher.bcsdk")
    student_path = copy_as_ensemble(exact_bundle, tmp_path / "student.bcsdk", "-student")
    report = compare_bundle(student_path, held_out_images[:4], teacher_path, profile="exact")
    scores = {score.measure: score for score in report.scores}
    assert scores[Measure.LATENCY].target_ratio == 5
    assert (scores[Measure.MEMORY].limit_mb, scores[Measure.FILE_SIZE].limit_mb) == (200, 25)
    assert scores[Measure.FILE_SIZE].bcsdk_value == Path(student_path).stat().st_size / 1e6
    with pytest.raises(bcsdk.UsageError, match="is not a student of"):
        compare_bundle(teacher_path, held_out_images[:4], student_path, profile="exact")


def test_early_exit_rate_covers_timed_images(fast_bundle, held_out_images):
    indices = predict_exit_indices(fast_bundle, held_out_images)
    masks = indices == 0, indices == 1, np.isnan(indices)
    paths = [str(held_out_images[np.flatnonzero(mask)[0]]) for mask in masks]
    with open_target(
        str(fast_bundle), paths, LoadOptions(threads=1, profile="fast"), 0.05, ["processes"]
    ) as target:
        report = benchmark_bundle(target, PerformanceLimits())
    assert report.early_exit_rate == 2 / 3
    groups = report.exit_latencies
    assert [(group.exit_number, group.case_count) for group in groups] == [
        (1, 1),
        (2, 1),
        (None, 1),
    ]
    assert report.slowest.mean_seconds == max(group.mean_seconds for group in groups)
    assert report.slowest.image in paths
    assert b"67% of 3 images" in render_html_report(report)
