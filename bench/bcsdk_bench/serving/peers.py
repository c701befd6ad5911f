"""Single-row throughput of other servers, each running the reference baseline, tuned for speed."""

import json
import pickle
import sys
from collections.abc import AsyncIterator

from bcsdk.errors import Error, UsageError, log_warning
from bcsdk_bench.peers.model_files import export_pipeline, load_trained_members, restrict_to_inputs
from bcsdk_bench.scenarios.target import BenchmarkTarget
from bcsdk_bench.serving.load_generator import LoadGenerator
from bcsdk_bench.serving.processes import HOST, find_free_port, start_server
from bcsdk_bench.serving.scenarios import ROW_CLIENT_COUNT, PeerServerResult, ServingScenarios
from bcsdk_bench.serving.wrappers import SPEC_FILE_NAME
from bcsdk_export.common.threads import limit_threads

_WRAPPER_PACKAGE = "bcsdk_bench.serving.wrappers"


class PeerServers:
    """FastAPI and MLServer, which receive the same requests as `scenarios`."""

    def __init__(
        self, target: BenchmarkTarget, scenarios: ServingScenarios, duration_seconds: float
    ) -> None:
        self._model = target.model
        self._directory = target.scratch_directory
        self._scenarios = scenarios
        self._duration_seconds = duration_seconds
        if not (members := load_trained_members(target.model)):
            raise UsageError(
                "--peers requires the trained models of the bundle, which are not in the cache; "
                "use wdbc, or a bundle that you trained recently"
            )
        spec = export_pipeline(target.model, target.bundle_path, self._directory, members)
        spec = restrict_to_inputs(spec, ["table"])
        (self._directory / SPEC_FILE_NAME).write_bytes(pickle.dumps(spec))

    async def measure_servers(self, mlserver_path: str | None) -> AsyncIterator[PeerServerResult]:
        """Yield a result for each configuration of FastAPI and, if it has a path, of MLServer."""
        thread_count = self._model.options.threads
        for worker_count in sorted({1, thread_count}):
            port = find_free_port()
            command = [sys.executable, "-m", "uvicorn", f"{_WRAPPER_PACKAGE}.fastapi_app:app"]
            command += [f"--host={HOST}", f"--port={port}", f"--workers={worker_count}"]
            command += ["--loop=uvloop", "--http=httptools", "--no-access-log"]
            yield await self._measure_server("FastAPI", f"workers {worker_count}", command, port)
        if mlserver_path:
            # A batch fills without delay only if there are at least as many idle clients.
            parallel_batch_size = ROW_CLIENT_COUNT // max(thread_count, 2) or 1
            command = [mlserver_path, "start", "."]
            for worker_count, size in (0, ROW_CLIENT_COUNT), (thread_count, parallel_batch_size):
                self._write_mlserver_settings(port := find_free_port(), worker_count, size)
                setting = f"parallel workers {worker_count}, batches of {size}"
                try:
                    yield await self._measure_server("MLServer", setting, command, port)
                except Error as error:
                    if not worker_count:
                        raise
                    # The parallel workers of MLServer 1.7.1 cannot start on Python 3.14.
                    log_warning("skipped MLServer with %s: %s", setting, error)

    def _write_mlserver_settings(self, port: int, worker_count: int, batch_size: int) -> None:
        server_settings = {
            "host": HOST,
            "http_port": port,
            "grpc_port": 0,
            "debug": False,
            "metrics_endpoint": None,
            "gzip_enabled": False,
            "parallel_workers": worker_count,
        }
        model_settings = {
            "name": self._model.manifest.name,
            "implementation": f"{_WRAPPER_PACKAGE}.mlserver_runtime.BaselineRuntime",
            "max_batch_size": batch_size,
            "max_batch_time": 0.01,
        }
        (self._directory / "settings.json").write_text(json.dumps(server_settings))
        (self._directory / "model-settings.json").write_text(json.dumps(model_settings))

    async def _measure_server(
        self, name: str, setting: str, command: list[str], port: int
    ) -> PeerServerResult:
        ready_path = f"{self._scenarios.model_path}/ready"
        # So few rows gain nothing from a thread pool, and waking one would only slow the peers.
        with limit_threads(1), start_server(command, port, ready_path, self._directory):
            generator = LoadGenerator(port, self._scenarios.requests)
            # Reconnect after the warm-up: a worker that started late has no connections yet.
            await generator.run_closed_loop(ROW_CLIENT_COUNT, self._duration_seconds / 2)
            generator.close()
            totals = await generator.run_closed_loop(ROW_CLIENT_COUNT, self._duration_seconds)
            generator.close()
        return PeerServerResult(name, setting, totals.correct_per_second, totals.failure_count)
