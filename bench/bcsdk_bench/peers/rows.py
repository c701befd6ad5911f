"""Comparison with the baselines on table rows: singly, in bulk, and for `wdbc` from CSV to CSV."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from bcsdk.runtime.model import Model
from bcsdk_bench.baselines.backend import Array, Backend
from bcsdk_bench.baselines.engines import open_onnxruntime_session
from bcsdk_bench.baselines.onnx_conversion import build_wdbc_graph, convert_classifier
from bcsdk_bench.baselines.pipeline import BaselineCase, BaselinePipeline
from bcsdk_bench.measurement.process import measure_processes
from bcsdk_bench.measurement.timing import compute_max_difference, time_calls
from bcsdk_bench.peers.candidates import CandidateSet
from bcsdk_bench.peers.model_files import restrict_to_inputs
from bcsdk_bench.peers.scores import MEASURE_TITLES, Candidate, Measure
from bcsdk_bench.scenarios.throughput import BULK_ROW_COUNT

CSV_ROW_COUNT = 1_000_000
_SINGLE_ROW_COUNT = 32


class RowComparison:
    """Scores the workload's rows, without their images."""

    def __init__(self, candidates: CandidateSet) -> None:
        self._candidates = candidates
        self._target = candidates.target
        self._spec = restrict_to_inputs(candidates.spec, ["table"])
        is_wdbc = candidates.report.recipe == "wdbc"
        self._graph_path = (
            self._write_wdbc_graph() if is_wdbc and candidates.load_members() else None
        )

    def run(self, model: Model) -> None:
        """Add the scores at the thread count of `model`."""
        workload = self._target.workload
        thread_count = model.options.threads
        if not workload.images:
            batches = list(workload.create_matrix(_SINGLE_ROW_COUNT)[:, None])
            # One row gains nothing from a thread pool, and waking one would only slow the peers.
            backends = self._measure_speed(Measure.LATENCY, model, batches, 1)
            self._candidates.measure_cold_starts(
                thread_count, self._spec, backends, workload.rows[0], BaselineCase(rows=batches[0])
            )
        batches = [workload.create_matrix(BULK_ROW_COUNT)]
        self._measure_speed(Measure.BULK_ROWS, model, batches, thread_count)
        if self._graph_path:
            self._measure_csv_scoring(model, self._graph_path)

    def _measure_speed(
        self, measure: Measure, model: Model, batches: list[Array], peer_thread_count: int
    ) -> dict[Candidate, Backend]:
        """Score the seconds per row, and return the backends of the baselines."""
        candidates = self._candidates
        cases = [BaselineCase(rows=rows) for rows in batches]
        backends = candidates.create_backends(self._spec, peer_thread_count, cases[0])
        title = f"optimized baseline, {MEASURE_TITLES[measure]}"
        candidates.describe_backend(title, backends.get(Candidate.OPTIMIZED))
        calls = {
            Candidate.BCSDK: _map_calls(model.predict, [rows[0] for rows in batches])
            if measure is Measure.LATENCY
            else _map_calls(model.predict_proba, batches)
        }
        if self._graph_path:
            session = open_onnxruntime_session(self._graph_path, peer_thread_count)
            calls[Candidate.SKL2ONNX] = _map_calls(
                functools.partial(session.run, [session.get_outputs()[0].name]),
                [{"rows": rows.astype(np.float32)} for rows in batches],
            )
        for peer, backend in backends.items():
            calls[peer] = _map_calls(BaselinePipeline(self._spec, backend).predict, cases)
        expected = model.predict_proba(np.concatenate(batches))
        differences: dict[Candidate, float] = {
            peer: compute_max_difference(expected, np.reshape(call(), expected.shape))
            for peer, call in calls.items()
            if peer is not Candidate.BCSDK
        }
        durations = time_calls(calls, self._target.duration_seconds / 20)
        row_seconds = {key: seconds / len(expected) for key, seconds in durations.items()}
        candidates.report.add_scores(
            measure, model.options.threads, row_seconds, differences, has_images=False
        )
        return backends

    def _write_wdbc_graph(self) -> str:
        members: Any = self._candidates.load_members()
        sklearn_stage, *forest_stages, fusion_stage = self._spec.stages
        sklearn_member = members[sklearn_stage.file]
        classifiers = zip(sklearn_stage.outputs[1:], sklearn_member.classifiers, strict=True)
        graphs = {
            name: convert_classifier(each, sklearn_stage.library) for name, each in classifiers
        }
        for stage in forest_stages:
            graphs[stage.name] = convert_classifier(members[stage.file].model, stage.library)
        path = self._target.scratch_directory / "wdbc.onnx"
        path.write_bytes(build_wdbc_graph(sklearn_member.transformer, graphs, fusion_stage))
        return str(path)

    def _measure_csv_scoring(self, model: Model, graph_path: str) -> None:
        target = self._target
        thread_count = model.options.threads
        input_path, bcsdk_path, pandas_path = (
            str(target.scratch_directory / f"{name}.csv") for name in ("input", "bcsdk", "pandas")
        )
        lines = [",".join(map(repr, row.tolist())) for row in target.workload.rows]
        with open(input_path, "w") as file:
            file.write(",".join(["id", *model.columns]) + "\n")
            indexed_lines = zip(range(CSV_ROW_COUNT), itertools.cycle(lines))
            file.writelines(f"{index},{line}\n" for index, line in indexed_lines)
        script = ["-m", "bcsdk_bench.baselines.pandas_csv", graph_path, str(thread_count)]
        commands = {
            Candidate.BCSDK: target.build_argv("infer", thread_count, input_path, "-o", bcsdk_path),
            Candidate.PANDAS: [*script, input_path, pandas_path, *model.classes],
        }
        runs = measure_processes(commands, target.duration_seconds / 2)
        outputs = (pd.read_csv(path, usecols=["probability"]) for path in (bcsdk_path, pandas_path))
        differences = {Candidate.PANDAS: compute_max_difference(*outputs)}
        report = self._candidates.report
        durations = {key: run.total_seconds for key, run in runs.items()}
        report.add_scores(Measure.CSV_TIME, thread_count, durations, differences, has_images=False)
        peaks_mb = {key: run.peak_memory_mb for key, run in runs.items()}
        report.add_scores(Measure.CSV_MEMORY, thread_count, peaks_mb, has_images=False)


def _map_calls(function: Callable[[Any], Any], items: list[Any]) -> Callable[[], list[Any]]:
    return lambda: list(map(function, items))
