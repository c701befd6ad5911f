"""`bcsdk bench BUNDLE`: its report, its limits and its HTML page."""

import json
import subprocess
import sys
from html.parser import HTMLParser

import pytest
from PIL import Image

import bcsdk
from bcsdk.loading import LoadOptions
from bcsdk_bench.kernels.synthetic_images import create_stained_tissue
from bcsdk_bench.measurement.process import ProcessMeasurement
from bcsdk_bench.scenarios.target import open_target
from bcsdk_bench.suite import runner
from support.bundles import write_image_bundle

SHORT_RUN = "--duration", 0.05, "--threads", 1


@pytest.fixture
def process_stubs(monkeypatch):
    """Report 1 second for every subprocess, 50 MB for one case, and 5,000 MB in bulk."""
    monkeypatch.setattr(runner, "measure_process", lambda _: ProcessMeasurement(1, 1, 5000))
    monkeypatch.setattr(
        runner,
        "measure_processes",
        lambda commands, _: dict.fromkeys(commands, ProcessMeasurement(1, 1, 50)),
    )


def test_report_uses_self_test_without_inputs(run_bench):
    exit_status, report = run_bench("wdbc", "--json", "--duration", 1, "--threads", 3)
    assert exit_status == 0
    assert report["inputs"]["self_test"] and report["inputs"]["rows"] == 8
    latency = report["latency"]
    assert 0 < latency["p50_seconds"] <= latency["p90_seconds"] <= latency["p99_seconds"]
    assert latency["max_seconds"] >= max(latency["mean_seconds"], latency["p99_seconds"])
    assert report["peak_memory_mb"] >= report["one_case_memory_mb"] > 0
    assert [point["threads"] for point in report["thread_sweep"]] == [1, 2, 3]
    stage_names = [stage.name for stage in bcsdk.load("wdbc").manifest.stages]
    assert [stage["name"] for stage in report["stages"]] == ["read", *stage_names, "decide"]
    assert report["server"]["rate"] == 0.5 / latency["mean_seconds"]
    assert [point["size"] for point in report["batch_sweep"]] == [4**n for n in range(8)]
    assert report["slowest"] is report["early_exit_rate"] is None
    assert report["stability"]["is_deterministic"]


def test_report_profiles_native_layers(run_bench, process_stubs, tmp_path):
    Image.fromarray(create_stained_tissue(32, 48)).save(image_path := tmp_path / "image.png")
    bundle_path = write_image_bundle(tmp_path / "color.bcsdk")
    argv = bundle_path, image_path, *SHORT_RUN, "--engine"
    layers = run_bench(*argv, "native", "--json")[1]["layers"]
    (dense,) = (layer for layer in layers if layer["multiply_count"])
    assert (dense["network"], dense["precision"], dense["multiply_count"]) == ("net", "FP32", 3 * 2)
    assert 0 < dense["peak_fraction"] < 1 < len(layers)
    assert "Time per layer kind" in run_bench(*argv, "native")[1]
    assert run_bench(*argv, "onnxruntime", "--json")[1]["layers"] == []


def test_invalid_row_is_reported_and_not_timed(run_bench, tmp_path):
    model = bcsdk.load("wdbc")
    valid_row = [str(model.manifest.self_test[0].row[name]) for name in model.columns]
    rows = [model.columns, valid_row, ["text", *valid_row[1:]]]
    (table_path := tmp_path / "cases.csv").write_text("\n".join(map(",".join, rows)))
    exit_status, text = run_bench("wdbc", table_path, "--duration", 1, "--threads", 1)
    assert exit_status == 1
    assert "rows 1, failed and not timed 1" in text and "row 3: radius_mean" in text


def test_bench_requires_only_base_install(tmp_path):
    report_path = str(tmp_path / "page.html")
    extras = "torch sklearn scipy pandas lightgbm xgboost treelite numba onnx openvino psutil"
    script = f"""
import sys
sys.modules.update(dict.fromkeys({extras!r}.split() + ["threadpoolctl", "tqdm"]))
from bcsdk.cli.main import main
assert main(["bench", "wdbc", "--duration=1", "--threads=1", "--report", {report_path!r}]) == 0
assert main(["bench", "kernels", "forest", "bootstrap"]) == 0
assert main(["bench", "kernels", "macenko", "--peers"]) == 2
"""
    completed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert completed.returncode == 0, completed.stderr
    assert "`peers` extra" in completed.stderr


def test_long_run_is_allocated_to_single_stream_and_explicit_rate():
    with open_target("wdbc", [], LoadOptions(threads=1), 1) as target:
        default, with_rate = (runner.allocate_durations(target, 3600, rate) for rate in (None, 5))
    assert sum(default.values()) == pytest.approx(3600) == sum(with_rate.values())
    assert default["single_stream"] > 3500 and with_rate["server"] > 1750


@pytest.mark.usefixtures("process_stubs")
@pytest.mark.parametrize(
    ("argv", "expected_checks"),
    [
        (["--max-p99-ms", 1e6], {"single-stream p99": True}),
        (["--max-p99-ms", 1e-5, "--rate", 100], {"single-stream p99": False, "server p99": False}),
        (["--max-memory-mb", 4999], {"peak memory": False}),
        (["--max-memory-mb", 5000], {"peak memory": True}),
    ],
)
def test_limits_determine_exit_status(run_bench, monkeypatch, argv, expected_checks):
    # The budget would count pytest's own memory.
    monkeypatch.setattr("bcsdk.runtime.sessions.MemoryBudget", lambda _: None)
    exit_status, report = run_bench("wdbc", "--json", *SHORT_RUN, "--skip", "batches,stages", *argv)
    assert {check["metric"]: check["passed"] for check in report["checks"]} == expected_checks
    assert exit_status == (0 if all(expected_checks.values()) else 1)
    assert report["batch_sweep"] == report["stages"] == []


@pytest.mark.usefixtures("process_stubs")
def test_p99_limit_extends_short_scenarios(run_bench):
    argv = "--duration", 0.001, "--threads", 1, "--max-p99-ms", 1e6, "--rate", 1000
    exit_status, report = run_bench("wdbc", "--json", *argv)
    assert exit_status == 0
    assert min(report["latency"]["calls"], report["server"]["latency"]["calls"]) >= 500


@pytest.mark.usefixtures("process_stubs")
def test_p99_limit_fails_with_too_few_calls(run_bench, monkeypatch):
    monkeypatch.setattr(runner, "_MAX_EXTENDED_SECONDS", 0)
    argv = "--duration", 0.001, "--threads", 1, "--max-p99-ms", 1e6, "--rate", 2
    exit_status, report = run_bench("wdbc", "--json", *argv)
    assert exit_status == 1
    assert [check["passed"] for check in report["checks"]] == [False, False]
    assert "needs 500 calls, or about 250 s" in report["checks"][1]["error"]


@pytest.mark.usefixtures("process_stubs")
def test_baseline_fails_regressed_metrics(run_bench, tmp_path):
    baseline = run_bench("wdbc", "--json", *SHORT_RUN)[1]
    baseline["latency"]["mean_seconds"] = 1e3
    baseline["settings"]["threads"] = 8
    baseline |= {"cases_per_second": 1e-3, "cold_start_seconds": 0.9, "peak_memory_mb": 4000}

    def find_regressions(*argv):
        (path := tmp_path / "baseline.json").write_text(json.dumps(baseline))
        exit_status, report = run_bench("wdbc", "--json", *SHORT_RUN, "--baseline", path, *argv)
        assert report["baseline_differences"] == ["The baseline had threads 8, and this run 1."]
        return exit_status, [check["metric"] for check in report["checks"] if not check["passed"]]

    assert find_regressions() == (1, ["peak memory"])
    assert find_regressions("--tolerance", 30) == (0, [])
    baseline["latency"]["mean_seconds"] = 1e-12
    baseline["cases_per_second"] = 1e15
    expected = ["mean latency", "throughput", "cold start", "peak memory"]
    assert find_regressions("--tolerance", 5) == (1, expected)


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.attributes = set()
        self.text = ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        self.text += data


@pytest.mark.usefixtures("process_stubs")
def test_html_report_is_self_contained_and_escapes_file_names(run_bench, tmp_path):
    valid_name = "<img src=x>&amp;.png"
    invalid_name = "<script>alert(1).png"
    (directory := tmp_path / "slides").mkdir()
    Image.fromarray(create_stained_tissue(40, 60)).save(directory / valid_name)
    (directory / invalid_name).write_text("not an image")
    bundle_path = write_image_bundle(tmp_path / "color.bcsdk")
    report_path = tmp_path / "page.html"
    exit_status, text = run_bench(bundle_path, directory, *SHORT_RUN, "--report", report_path)
    page = ParsedPage(report_path)
    assert exit_status == 1 and valid_name in page.text and invalid_name in page.text
    assert {"img", "script", "link"}.isdisjoint(page.tags)
    assert {"src", "href"}.isdisjoint(page.attributes)
    assert page.tags.count("svg") == page.tags.count("figcaption") >= 5
    assert "Throughput by batch size" in page.text
    assert text.partition("Single stream")[2].splitlines()[0].strip() in page.text
