"""The root group: exit statuses, lazy imports, logging and process set-up."""

import json
import logging
import os
import signal
import subprocess
import sys
import time

import click
import pytest

from bcsdk.cli.main import cli, main
from support.cli import BCSDK_COMMAND, run_cli
from support.tables import create_wdbc_cells, to_csv


def run_and_evaluate(argv, expression):
    """Run a command in a new interpreter, and return the value of `expression` at exit."""
    script = (
        "import atexit, json, os, sys; from bcsdk.__main__ import start;"
        f"atexit.register(lambda: print(json.dumps({expression}))); start()"
    )
    environment = {name: os.environ[name] for name in os.environ.keys() - {"OPENBLAS_NUM_THREADS"}}
    output = subprocess.check_output([sys.executable, "-c", script, *argv], env=environment)
    return json.loads(output.splitlines()[-1])


def test_root_help_imports_no_command():
    modules = run_and_evaluate(["--help"], "list(sys.modules)")
    prefixes = "bcsdk.cli.commands", "bcsdk_", "numpy"
    assert [name for name in modules if name.startswith(prefixes)] == []


def test_infer_imports_only_what_it_uses():
    modules = run_and_evaluate(["infer", "wdbc", "cases.csv"], "list(sys.modules)")
    unused = {"logging", "importlib.metadata", "bcsdk.jobs.resume", "bcsdk.fog", "bcsdk.service"}
    assert (unused | {"isal"}) & set(modules) == set()


@pytest.mark.parametrize(("name", "expected"), [("infer", "1"), ("inspect", None)])
def test_only_inference_commands_limit_openblas(name, expected):
    assert run_and_evaluate([name, "-h"], "os.getenv('OPENBLAS_NUM_THREADS')") == expected


def test_progress_is_logged_to_stderr_only_during_command(monkeypatch, capsys):
    logger = logging.getLogger("bcsdk_export.training")

    def log_messages(**_):
        logger.info("fold %d", 1)
        logging.getLogger("other_library").info("hidden")

    monkeypatch.setattr(cli.get_command(click.Context(cli), "inspect"), "callback", log_messages)
    assert main(["inspect", "wdbc"]) == main(["inspect", "wdbc"]) == 0
    log_messages()
    assert capsys.readouterr().err == "fold 1\n" * 2


@pytest.mark.parametrize(
    ("command_line", "cause"),
    [
        ("", "Usage: bcsdk"),
        ("infr", "Did you mean"),
        ("serve wdbc --audit log --no-audit", "mutually exclusive"),
        ("serve wdbc --replicas 2", "--replicas requires --ray"),
        ("serve wdbc --port 0 --tls-key key", "--tls-key requires --tls-cert"),
        ("sign color.bcsdk", "exactly one of --key and --new-key"),
        ("sign --key a --new-key b", "exactly one of --key and --new-key"),
        ("update color.bcsdk", "exactly one of --cloud and --rollback"),
    ],
)
def test_invalid_command_line_exits_with_2(command_line, cause):
    completed = run_cli(*command_line.split(), in_process=True)
    assert (completed.returncode, completed.stdout) == (2, "")
    assert cause in completed.stderr


def test_unknown_instruction_set_error_lists_supported_ones():
    completed = run_cli("infer", "wdbc", "cases.csv", env={**os.environ, "BCSDK_ISA": "mmx"})
    assert completed.returncode == 2
    assert "BCSDK_ISA:" in completed.stderr and "baseline" in completed.stderr


def test_closed_pipe_exits_silently(directory):
    (directory / "cases.csv").write_text(to_csv(create_wdbc_cells(9000)))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*BCSDK_COMMAND, "infer", "wdbc", "cases.csv"], **pipes) as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 128 + signal.SIGPIPE


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_exits_silently_and_leaves_no_output(directory, signal_number):
    os.mkfifo("slow.csv")
    original_files = set(os.listdir())
    command = [*BCSDK_COMMAND, "infer", "wdbc", "cases.csv", "slow.csv", "-o", "out.csv"]
    with (
        subprocess.Popen(
            command,
            stderr=subprocess.PIPE,
            # A shell starts background jobs with Ctrl-C ignored.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process,
        open("slow.csv", "w"),
    ):
        time.sleep(0.1)
        process.send_signal(signal_number)
        assert process.stderr.read() == b""
    assert process.returncode == 128 + signal_number
    assert set(os.listdir()) == original_files


def test_inspect_shows_model_card_and_runs_self_test():
    output = run_cli("inspect", "wdbc", "--check").stdout
    for text in ("not a medical device", "radius_mean", "features of training cases", "passed"):
        assert text in output
    report = json.loads(run_cli("inspect", "wdbc", "--json", "--check").stdout)
    assert (report["name"], report["check"]["passed"]) == ("wdbc", True)


def test_exit_reports_no_nanobind_leaks():
    script = """
import onnx.defs
from bcsdk.__main__ import start
cycle = [onnx.defs.get_schema("Relu")]
cycle.append(cycle)
start()
"""
    completed = subprocess.run([sys.executable, "-c", script, "--version"], capture_output=True)
    assert (completed.returncode, completed.stderr) == (0, b"")
