"""`infer --ray` and `serve --ray`, on one real cluster on loopback."""

import contextlib
import json
import os
import pickle
import socket
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import psutil
import pytest
import trustme

from bcsdk import UsageError, load, wire
from bcsdk.loading import LoadOptions
from bcsdk.server.tokens import issue_token
from bcsdk.system.telemetry import OPT_OUT_VARIABLES
from support.bundles import write_release
from support.cli import BCSDK_COMMAND, run_cli, start_command
from support.images import encode_image, make_noise
from support.server import ServerClient, wait_until
from support.slides import TUMOR_MAP, damage_tile, draw_slide, write_slide_bundle, write_tiff
from support.tables import create_wdbc_cells, to_csv

HEAD_SCRIPT = """
import sys, ray
context = ray.init(
    "local", num_cpus=2, num_gpus=0, resources={"TPU": 0}, include_dashboard=False,
    object_store_memory=100 << 20, _temp_dir=sys.argv[1], log_to_driver=False,
)
print("address", context.address_info["gcs_address"], flush=True)
sys.stdin.read()
ray.shutdown()
"""


@pytest.fixture(scope="module")
def cluster():
    with tempfile.TemporaryDirectory() as home:  # short, as it will hold Unix sockets
        # Without this file the head asks the clouds' metadata addresses where it is running.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        env = os.environ | {
            "HOME": home,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # loopback, not found by a public address
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": os.urandom(32).hex(),
            "RAY_memory_monitor_refresh_ms": "0",  # other programs' memory must not end a worker
        }
        # The workers must get these from bcsdk.
        head_env = {name: env[name] for name in env.keys() - OPT_OUT_VARIABLES.keys()}
        head_env["RAY_USAGE_STATS_ENABLED"] = "0"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(
            [sys.executable, "-c", HEAD_SCRIPT, home], env=head_env, **pipes
        ) as head:
            head.address = next(s.split()[1] for s in head.stdout if s.startswith("address"))
            head.env = env
            assert head.address.startswith("127.0.0.1:")
            yield head


def find_workers(cluster, title):
    matches = []
    for process in psutil.Process(cluster.pid).children(recursive=True):
        try:
            if " ".join(process.cmdline()).startswith(title):
                matches.append(process)
        except psutil.Error:
            pass
    return matches


def get_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def test_infer_output_is_unchanged_when_worker_is_killed(cluster, tmp_path):
    write_release(tmp_path / "model.bcsdk", "1")
    (tmp_path / "slides").mkdir()
    for index in range(150):
        data = encode_image(make_noise((32, 32, 3), seed=index), "PNG")
        (tmp_path / f"slides/{index}.png").write_bytes(data[:50] if index % 70 == 1 else data)
    argv = ["infer", "model.bcsdk", "slides", "missing.png", "--threads", "1"]
    expected = run_cli(*argv, cwd=tmp_path)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [*BCSDK_COMMAND, *argv, "--ray", cluster.address]
    with subprocess.Popen(command, cwd=tmp_path, env=cluster.env, **pipes) as job:
        busy_workers = wait_until(
            lambda: find_workers(cluster, "ray::Map") or job.poll() is not None, 300
        )
        assert job.poll() is None, job.stderr.read()
        busy_workers[0].kill()
        stdout, stderr = job.communicate()
    assert (job.returncode, stdout) == (1, expected.stdout)
    assert stderr.endswith(expected.stderr)
    results = [json.loads(line) for line in stdout.splitlines()]
    assert (len(results), results[0]["source"]) == (151, "slides/0.png")
    assert {result["error_code"] for result in results} == {None, "corrupt_file", "file_unreadable"}


def test_slide_blocks_run_on_workers(cluster, tmp_path):
    write_slide_bundle(tmp_path / "model.bcsdk")
    damage_tile(write_tiff(tmp_path / "a.tif", draw_slide(TUMOR_MAP)), 3, 2)
    argv = "infer", "model.bcsdk", "a.tif", "--stride", 4, "--threads", 1, "--slide-output"
    expected = run_cli(*argv, "local", cwd=tmp_path)
    actual = run_cli(*argv, "ray", "--ray", cluster.address, cwd=tmp_path, env=cluster.env)
    assert (actual.returncode, actual.stdout) == (0, expected.stdout)
    local_tiles, ray_tiles = (tmp_path / name / "a/tiles.csv" for name in ("local", "ray"))
    assert ray_tiles.read_text() == local_tiles.read_text()


def test_table_is_processed_in_windows_and_resumes(cluster, tmp_path):
    (tmp_path / "cases.csv").write_text(to_csv(create_wdbc_cells(9000)))
    expected = run_cli("infer", "wdbc", "cases.csv", "--format", "csv", cwd=tmp_path).stdout
    (tmp_path / "out.csv").write_text(expected[:5000])
    code = (
        "from bcsdk.cluster import batch; batch.TASK_ROW_COUNT = batch.MAX_WINDOW_TASKS = 2;"
        "from bcsdk.__main__ import start; start()"
    )
    argv = "infer", "wdbc", "cases.csv", "-o", "out.csv", "--resume", "--ray", cluster.address
    subprocess.run([sys.executable, "-c", code, *argv], cwd=tmp_path, env=cluster.env, check=True)
    assert (tmp_path / "out.csv").read_text() == expected


def test_replicas_enforce_access_control_and_survive_crash(cluster, tmp_path):
    authority, port = trustme.CA(), get_free_port()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "tls")
    token = {"authorization": f"Bearer {issue_token(str(tmp_path / 'tokens'), 'clinic')}"}
    write_release(tmp_path / "model.bcsdk", "1")
    (tmp_path / "a.png").write_bytes(image := encode_image(make_noise((32, 32, 3)), "PNG"))
    expected = json.loads(run_cli("infer", "model.bcsdk", "a.png", cwd=tmp_path).stdout)
    argv = "serve", "model.bcsdk", "--ray", cluster.address, "--port", port, "--tls-cert", "tls"
    argv += "--tokens", "tokens", "--audit", "audit"
    client = ServerClient(f"https://127.0.0.1:{port}", ca_certs=str(tmp_path / "ca.pem"))
    inputs = {wire.IMAGE: wire.to_bytes_tensor([image])}
    with start_command(
        tmp_path / "log", *argv, ready_pattern="listening", cwd=tmp_path, env=cluster.env
    ) as server:
        assert client.infer("colour", inputs).status == 401
        assert client.infer("colour", inputs, token | {"origin": "https://a.example"}).status == 403
        first, second = find_workers(cluster, "ray::ServeReplica")
        assert OPT_OUT_VARIABLES.items() <= second.environ().items()
        first.kill()
        wait_until(lambda: client.infer("colour", inputs, token).status == 200)
        for _ in range(5):
            (result,) = client.get_results("colour", inputs, token)
            assert result.probabilities == expected["probabilities"]
    assert server.returncode == 0
    assert '"caller":"clinic"' in (tmp_path / "audit").read_text()
    wait_until(lambda: not find_workers(cluster, "ray::ServeReplica"))


def test_worker_rejects_different_bundle_or_image(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # undoes what the import sets
    from bcsdk.cluster import batch

    model = load(write_release(tmp_path / "model.bcsdk", "1"))
    Path("a.png").write_bytes(encode_image(make_noise((32, 32, 3)), "PNG"))
    ((task,),) = batch._iter_windows(batch._iter_case_tasks([model.parser.parse_cases(["a.png"])]))

    def run_task(digest):
        config = batch._WorkerConfig("model.bcsdk", LoadOptions(), str(tmp_path), digest, "exact")
        return pickle.loads(batch._run_task({"task": task}, config)["outcome"])

    (actual,) = list(*run_task(model.digest))
    assert actual.input_hash
    assert actual == replace(model.predict("a.png"), input_hash=actual.input_hash)
    assert "another bundle" in str(run_task("0" * 64))
    Path("a.png").write_bytes(encode_image(make_noise((33, 33, 3)), "PNG"))
    assert "a.png is missing or differs" in str(run_task(model.digest))


@pytest.mark.parametrize(
    ("addresses", "use_tls", "is_accepted"),
    [
        (["127.0.0.1", "::1"], "0", True),
        (["192.0.2.1", "192.0.2.2"], "0", False),
        (["192.0.2.1"], "", False),
        (["192.0.2.1", "192.0.2.2"], "1", True),
    ],
)
def test_cluster_beyond_loopback_requires_tls(monkeypatch, addresses, use_tls, is_accepted):
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # undoes what the import sets
    from bcsdk.cluster import connection

    nodes = [{"Alive": True, "NodeManagerAddress": address} for address in addresses]
    nodes.append({"Alive": False, "NodeManagerAddress": "192.0.2.9"})
    mock_ray = mock.Mock(exceptions=connection.ray.exceptions, nodes=lambda: nodes)
    monkeypatch.setattr(connection, "ray", mock_ray)  # so no connection is made
    monkeypatch.setenv("RAY_USE_TLS", use_tls)
    rejection = pytest.raises(UsageError, match=r"192\.0\.2\.1.*RAY_USE_TLS=1")
    with (
        contextlib.nullcontext() if is_accepted else rejection,
        connection.connect_to_cluster("auto"),
    ):
        assert is_accepted
    mock_ray.shutdown.assert_called_once()


@pytest.fixture
def closed_socket():
    """Bound but not listening, so connections to it fail and no other program can take its port."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield bound_socket


def test_usage_error_is_reported_before_connecting(closed_socket):
    address = "{}:{}".format(*closed_socket.getsockname())
    for argv, cause in [
        (("infer", "wdbc", "-", "--ray", address), "files and directories"),
        (("serve", "wdbc", "--ray", address, "--host", "0.0.0.0"), "needs TLS and tokens"),
        (("serve", "wdbc", "--ray", address), "no Ray cluster is listening"),
    ]:
        completed = run_cli(*argv)
        assert (completed.returncode, cause in completed.stderr) == (2, True)
