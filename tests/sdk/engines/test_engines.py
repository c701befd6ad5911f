"""The engines' precision, threads, memory and telemetry."""

import os
import re
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
from onnx import helper

import bcsdk
from bcsdk.engines.base import RuntimeOptions, list_available_engines
from bcsdk.engines.onnxruntime import _require_cuda_build
from bcsdk_export.converters.onnx_builder import OnnxGraphBuilder
from bcsdk_kernels.cpu import get_cpu_quota, get_memory_limit_bytes
from support.bundles import create_color_graph, write_image_bundle


@pytest.mark.parametrize("engine", ["native", "onnxruntime", "openvino"])
def test_engines_compute_in_fp32(engine):
    rng = np.random.default_rng(0)
    rows, weights = rng.normal(size=(2, 256, 256)).astype(np.float32)
    builder = OnnxGraphBuilder(256)
    graph = builder.serialize([builder.add_affine(builder.input_name, weights, np.zeros(256))])
    (product,) = RuntimeOptions(1, engine).open_session(graph).run(rows)
    # In bf16 or f16 the error would be about 0.1 or 0.01.
    np.testing.assert_allclose(product, rows.astype(float) @ weights, atol=2e-4)


def test_unavailable_cuda_is_an_error(monkeypatch):
    if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        pytest.skip("this ONNX Runtime has CUDA")
    with pytest.raises(bcsdk.UsageError, match="install onnxruntime-gpu"):
        bcsdk.load("wdbc", device="cuda")
    # Simulate a build without its CUDA libraries, which lists the provider but runs on the CPU.
    monkeypatch.setattr("bcsdk.engines.onnxruntime._require_cuda_build", lambda: None)
    with pytest.raises(bcsdk.UsageError, match="could not start on CUDA"), pytest.warns():
        bcsdk.load("wdbc", device="cuda")


def test_cuda_library_diagnostics_go_to_stderr(monkeypatch, capsys):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: print("Failed to load libcudnn"))
    _require_cuda_build()
    assert capsys.readouterr() == ("", "Failed to load libcudnn\n")


@pytest.mark.parametrize(
    ("files", "quota"),
    [
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000"}, np.inf),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "150000 100000"}, 1.5),
        (
            {
                "proc/self/cgroup": "4:memory:/\n3:cpu,cpuacct:/docker/x",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "200000",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
            2,
        ),
        (
            {
                "proc/self/cgroup": "3:cpuacct,cpu:/a",
                "sys/fs/cgroup/cpu,cpuacct/a/cpu.cfs_quota_us": "300000",
                "sys/fs/cgroup/cpu,cpuacct/a/cpu.cfs_period_us": "100000",
            },
            3,
        ),
        (
            {
                "proc/self/cgroup": "3:cpuacct,cpu:/docker/x/a",
                "proc/self/mountinfo": "1 0 0:1 / /sys/fs/cgroup/cpuset rw - cgroup x rw,cpuset\n"
                "2 0 0:2 /docker/x /my\\040groups rw shared:1 - cgroup x rw,cpuacct,cpu",
                "my groups/a/cpu.cfs_quota_us": "50000",
                "my groups/a/cpu.cfs_period_us": "100000",
            },
            0.5,
        ),
        (
            {
                "proc/self/cgroup": "0::/a",
                "proc/self/mountinfo": "1 0 0:1 / /sys/fs/cgroup/unified rw - cgroup2 x rw",
                "sys/fs/cgroup/unified/a/cpu.max": "400000 100000",
            },
            4,
        ),
        ({}, np.inf),
    ],
)
def test_cpu_quota_is_read_from_cgroups(tmp_path, files, quota):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert get_cpu_quota(str(tmp_path)) == quota


@pytest.mark.parametrize(
    ("groups", "file"),
    [
        ("0::/a/b", "a/memory.max"),
        ("0::/a/b", "a/b/memory.high"),
        ("4:memory:/a\n3:cpu:/", "memory/a/memory.limit_in_bytes"),
    ],
)
def test_memory_limit_is_read_from_cgroups(tmp_path, groups, file):
    for name, text in {"proc/self/cgroup": groups, f"sys/fs/cgroup/{file}": "123456\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert (
        get_memory_limit_bytes(str(tmp_path))
        == 123456
        < get_memory_limit_bytes(str(tmp_path / "no groups"))
    )


def run_script(script, home):
    """Run `script` in a minimal environment, so that only bcsdk can disable telemetry."""
    environment = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    command = [sys.executable, "-c", script]
    completed = subprocess.run(
        command, env={**environment, "HOME": str(home)}, capture_output=True, text=True
    )
    assert completed.returncode == 0, completed.stderr
    return completed.stdout.strip()


def test_default_thread_count_follows_affinity(tmp_path):
    script = """
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import bcsdk
print(bcsdk.load("wdbc").options.threads)
"""
    assert run_script(script, tmp_path) == "1"


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
def test_inference_sends_and_stores_no_telemetry(tmp_path, engine):
    script = f"""
import sys
def block_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto", "urllib.Request"):
        print(event, flush=True)
        raise OSError("no network")
sys.addaudithook(block_network)
import bcsdk
bcsdk.load("wdbc", engine={engine!r}).predict([1.0] * 30)
"""
    assert run_script(script, tmp_path) == ""
    assert list(tmp_path.iterdir()) == []


def test_inference_imports_no_heavy_modules(tmp_path):
    script = """
import sys, bcsdk.cli.commands.infer
bcsdk.load("wdbc").predict([1.0] * 30)
print(*sys.modules)
"""
    heavy = {"numba", "torch", "scipy", "sklearn", "pandas", "cv2", "PIL", "pydicom", "openvino"}
    assert heavy.isdisjoint(run_script(script, tmp_path).split())


def test_memory_is_stable_across_batch_sizes(tmp_path):
    script = """
import resource, numpy as np, bcsdk
model, rows = bcsdk.load("wdbc", threads=1), np.ones((3000, 30))
def measure_peak_mb(sizes):
    for size in sizes:
        model.predict_proba(rows[:size])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
print(-measure_peak_mb([3000, 500]) + measure_peak_mb(range(1, 3000, 7)))
"""
    assert int(run_script(script, tmp_path)) < 10


def test_nncf_and_ray_telemetry_is_disabled(tmp_path):
    script = """
import bcsdk_export, bcsdk
from openvino_telemetry import Telemetry  # through which NNCF reports
from ray._common.usage.usage_lib import usage_stats_enabled
print(Telemetry("UA-0", "test", "1", enable_opt_in_dialog=False).consent, usage_stats_enabled())
"""
    assert run_script(script, tmp_path) == "False False"


def test_quota_of_one_cpu_starts_no_thread_pool(tmp_path):
    # The graph must exceed LARGE_FILE_BYTES: smaller ones always get one thread.
    graph = create_color_graph()
    graph.doc_string = " " * 2**21
    script = f"""
import os, bcsdk, bcsdk_kernels.cpu, cv2, numpy as np
bcsdk_kernels.cpu.get_cpu_quota = lambda: 1.0
before = len(os.listdir("/proc/self/task"))
model = bcsdk.load({str(write_image_bundle(tmp_path / "model", graph))!r})
image = np.random.default_rng(0).integers(0, 200, (900, 900, 3), np.uint8)
assert all(result.label for result in model.predict_many([image] * 4))
print(model.options.threads, cv2.getNumThreads(), len(os.listdir("/proc/self/task")) - before)
"""
    assert run_script(script, tmp_path) == "1 1 0"


def test_openvino_uses_requested_threads_and_precision(monkeypatch):
    from bcsdk.engines import openvino

    monkeypatch.setattr(openvino, "_create_session", lambda replicas, _: replicas[0])
    compiled = RuntimeOptions(1, "openvino").open_session(create_color_graph().SerializeToString())
    assert compiled.get_property("INFERENCE_NUM_THREADS") == 1
    assert compiled.get_property("INFERENCE_PRECISION_HINT") == openvino.ov.Type.f32


def test_available_engines_exclude_missing_package(monkeypatch):
    assert list_available_engines() == ["native", "onnxruntime", "openvino"]
    monkeypatch.setitem(sys.modules, "openvino", None)
    assert list_available_engines() == ["native", "onnxruntime"]


@pytest.mark.parametrize("worker_count", [0, 1.5])
def test_worker_count_must_be_positive_integer(worker_count):
    with pytest.raises(bcsdk.UsageError, match="worker_count must be an integer"):
        RuntimeOptions(1, worker_count=worker_count)


def test_openvino_load_error_names_file_and_cause_on_one_line(tmp_path):
    graph = create_color_graph()
    output_name = graph.graph.output[0].name
    node = next(node for node in graph.graph.node if output_name in node.output)
    node.output[0] = "scores"
    graph.graph.node.append(
        helper.make_node("Binarizer", ["scores"], [output_name], domain="ai.onnx.ml")
    )
    graph.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    path = write_image_bundle(tmp_path / "model", graph)
    with pytest.raises(bcsdk.BundleError) as raised:
        bcsdk.load(path, engine="openvino")
    assert re.fullmatch(r"cannot use .*model: OpenVINO .*Binarizer.*\.onnx\)", str(raised.value))
    assert "Exception from" not in str(raised.value)
