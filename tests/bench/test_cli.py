"""Dispatch within the `bcsdk bench` group, and validation of its options."""

import pytest

from bcsdk_bench.kernels import macenko
from bcsdk_bench.kernels.registry import FAMILIES


@pytest.mark.parametrize(
    "command_line",
    [
        "kernels macenko --json --threads 2",
        "--json --threads 2 kernels macenko",
        "--threads=2 kernels --json macenko",
        "--json --threads 2 -- kernels macenko",
        "kernels macenko --json --threads 2 --duration 1 --tolerance 5 --device cpu --engine auto",
        "kernels macenko --json --threads 2 --profile exact --rule sum --operating-point standard",
    ],
)
def test_kernels_accepts_released_command_lines(run_bench, monkeypatch, command_line):
    monkeypatch.setattr(macenko, "create_benchmarks", lambda thread_count, with_peers: [])
    exit_status, report = run_bench(*command_line.split())
    assert (exit_status, report["threads"], report["kernels"]) == (0, 2, [])


@pytest.mark.parametrize(
    ("command_line", "expected_usage"),
    [
        ("-h", "bcsdk bench [OPTIONS] BUNDLE"),
        ("wdbc --help", "bcsdk bench [OPTIONS] BUNDLE"),
        ("kernels -h", "bcsdk bench kernels [OPTIONS]"),
        ("serve -h", "bcsdk bench serve [OPTIONS] BUNDLE"),
        ("placements -h", "bcsdk bench placements [OPTIONS] BUNDLE"),
    ],
)
def test_help_describes_selected_command(run_bench, command_line, expected_usage):
    exit_status, text = run_bench(*command_line.split())
    assert exit_status == 0
    assert expected_usage in text


def test_kernels_help_lists_families_but_no_bundle_options(run_bench):
    text = run_bench("kernels", "--help")[1]
    assert all(family in text for family in FAMILIES)
    assert "--duration" not in text


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("", "Missing argument 'BUNDLE'"),
        ("wdbc missing.csv", "there is no case to time: missing.csv"),
        ("missing.bcsdk", "missing.bcsdk"),
        ("bundle", "cannot use bundle"),  # a path, although the default command has this name
        ("--threads 1 serve", "cannot use serve"),
        ("wdbc --peers --max-memory-mb 900", "the peers run in this process"),
        ("wdbc --teacher wdbc", "add --peers"),
        ("wdbc --rate 5 --skip server", "--rate requires the part server"),
        ("wdbc --max-memory-mb 900 --skip processes", "requires the part processes"),
        ("wdbc --baseline missing.json", "missing.json: No such file"),
        ("wdbc --baseline invalid.json", "is not a benchmark report"),
        ("wdbc --report missing/page.html", "missing/page.html: No such file"),
        ("wdbc --report a.csv", "ends in .html"),
        ("wdbc --rate=0", "Invalid value for '--rate'"),
        ("wdbc --duration=nan", "Invalid value for '--duration'"),
        ("wdbc --max-p99-ms=x", "Invalid value for '--max-p99-ms'"),
        ("wdbc --skip=all", "must be among server"),
        ("kernels --max-p99-ms 1", "--max-p99-ms can be used with a bundle, but not with kernels"),
        ("--skip paper kernels", "--skip can be used with a bundle, but not with kernels"),
        ("kernels fft", "a kernel family must be one of convolution, forest"),
        ("serve wdbc --rate 5", "add --soak"),
        ("serve wdbc --mlserver missing", "requires --peers"),
        ("placements wdbc a.csv --mbits 2,0", "Invalid value for '--mbits'"),
    ],
)
def test_invalid_usage_exits_with_status_2(
    run_bench, tmp_path, monkeypatch, command_line, expected_message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "invalid.json").write_text("{}")
    exit_status, message = run_bench(*command_line.split())
    assert exit_status == 2
    assert expected_message in message
