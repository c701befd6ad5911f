"""bcsdk as the user nobody, on a read-only file system, in a loopback-only network namespace."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from onnx import numpy_helper

from bcsdk.cli.main import COMMANDS, main
from support.bundles import create_color_graph, create_png, write_self_test_bundle
from support.ensemble import write_dataset, write_ensemble
from support.slides import TUMOR_MAP, draw_slide, write_slide_bundle, write_svs
from support.tables import WDBC, create_wdbc_cells, to_csv

SANDBOX = (
    "bwrap --unshare-all --die-with-parent --uid 65534 --gid 65534 --ro-bind / / --dev /dev "
    "--remount-ro /dev --proc /proc"
)
TRACER = "strace -f -qq --seccomp-bpf -e trace=connect,sendto,sendmsg,sendmmsg -o trace"
# Libraries disable telemetry if they detect CI or pytest, but bcsdk must disable it by itself.
INHERITED_VARIABLES = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH")

pytestmark = pytest.mark.skipif(
    not (shutil.which("bwrap") and shutil.which("strace"))
    or subprocess.run([*SANDBOX.split(), "true"], capture_output=True).returncode,
    reason="needs strace, and bubblewrap with user namespaces",
)

READ_ONLY_COMMANDS = """
infer wdbc cases.csv
infer large.bcsdk slide.png
infer large.bcsdk slide.png --engine openvino
infer tiles.bcsdk whole.svs
inspect large.bcsdk --check
serve large.bcsdk --port 8000 --no-audit &
infer large.bcsdk slide.png --cloud http://127.0.0.1:8000 --placement cloud
"""

ALL_COMMANDS = """
completion bash
train wdbc data.csv -o wdbc.bcsdk --config quick.toml
export rows.pt2 --spec rows.toml -o rows.bcsdk
export large.bcsdk --to openvino -o members
optimize tiny.bcsdk images/data.csv -o fast.bcsdk --student none --minutes 0.001
evaluate wdbc data.csv --report report.html
explain wdbc cases.csv -o explanations
models
inspect wdbc --check
tune large.bcsdk
bench large.bcsdk slide.png --duration 0.1 --peers --skip server,threads,processes
compile wdbc -o wdbc-c
sign large.bcsdk --key key
thin large.bcsdk -o thin.bcsdk
token add node --tokens tokens -o token
serve large.bcsdk --port 8000 --tokens tokens &
infer thin.bcsdk slide.png --cloud http://127.0.0.1:8000 --token-file token
update new.bcsdk --name colour --cloud http://127.0.0.1:8000 --token-file token
queue cases.csv
listen large.bcsdk --allow PACS &
results
"""


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    graph = create_color_graph()  # only large graphs are cached
    graph.graph.initializer.append(numpy_helper.from_array(np.ones(1 << 19, "f4"), "padding"))
    write_self_test_bundle(tmp_path / "large.bcsdk", graph=graph)
    Path("slide.png").write_bytes(create_png(1))
    write_slide_bundle("tiles.bcsdk")
    write_svs("whole.svs", draw_slide(TUMOR_MAP))
    Path("cases.csv").write_text(to_csv(create_wdbc_cells(1)))
    return tmp_path


def run_in_sandbox(commands, *wrapper_argv, **variables):
    completed = subprocess.run(
        [
            *SANDBOX.split(),
            *wrapper_argv,
            sys.executable,
            Path(__file__).with_name("run_commands.py"),
        ],
        input=commands,
        env={name: os.environ[name] for name in INHERITED_VARIABLES if name in os.environ}
        | variables,
        capture_output=True,
        text=True,
    )
    assert completed.returncode == 0, completed.stderr
    return completed


@pytest.mark.parametrize("home", [{}, {"HOME": "/nonexistent"}], ids=["unset", "missing"])
def test_commands_run_without_home_or_writable_directory(directory, home):
    completed = run_in_sandbox(
        READ_ONLY_COMMANDS if home else "\n".join(READ_ONLY_COMMANDS.splitlines()[:3]), **home
    )
    assert "Traceback" not in completed.stderr and '"status":"ok"' in completed.stdout


def test_commands_connect_only_to_specified_server(directory, capsys):
    assert {line.split()[0] for line in ALL_COMMANDS.strip().splitlines()} == set(COMMANDS)
    for name in ("home", "tmp", "images"):
        (directory / name).mkdir()
    header = create_wdbc_cells(0)[0][1:]
    rows = zip(WDBC.data[::4].tolist(), WDBC.target[::4], strict=True)
    cells = [[*header, "label"], *([*map(repr, row), "MB"[label]] for row, label in rows)]
    Path("data.csv").write_text(to_csv(cells))
    Path("quick.toml").write_text("folds = 2\ntrees = 5")
    program = torch.export.export(torch.nn.Linear(1, 2), (torch.zeros(2, 1),))
    torch.export.save(program, "rows.pt2")
    spec = 'classes = ["benign", "malignant"]\noutput = "logits"\ntable.columns = ["size"]'
    Path("rows.toml").write_text(spec)
    write_ensemble("tiny.bcsdk", write_dataset(directory / "images", 100), trained_count=20)
    assert main(["sign", "--new-key", "key"]) == 0
    Path("trusted").write_text(capsys.readouterr().out)

    # Only `update` needs trusted keys, and the other bundles are not signed.
    commands = ALL_COMMANDS.replace("\nupdate", "\nBCSDK_TRUSTED_KEYS=trusted\nupdate")
    directory_variables = {"HOME": str(directory / "home"), "TMPDIR": str(directory / "tmp")}
    run_in_sandbox(commands, "--bind", directory, directory, *TRACER.split(), **directory_variables)
    addresses = re.findall(r"\{sa_family=AF_INET.*?\}", Path("trace").read_text())
    # The specified address appears, which shows that the trace would record any other.
    assert set(addresses) == {
        '{sa_family=AF_INET, sin_port=htons(8000), sin_addr=inet_addr("127.0.0.1")}'
    }
