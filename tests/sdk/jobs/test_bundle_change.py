"""Cases of a stream that are queued while the server's bundle changes."""

import json
import shutil
import zipfile

import pytest
from msgspec.structs import replace

import bcsdk
from bcsdk.bundle import Bundle
from bcsdk.bundle.writer import copy_bundle, write_bundle
from support.cli import run_cli
from support.server import start_server
from support.tissue import make_tissue_image, save_image


def write_next_version(full_bundle, directory, change):
    """Return the paths of a full and a thin bundle, which differ from `full_bundle` by `change`."""
    full_path = directory / "next.bcsdk"
    thin_path = directory / "next-thin.bcsdk"
    with Bundle(full_bundle) as bundle, full_path.open("wb") as file:
        manifest = replace(bundle.manifest, version="2")
        resize, network, *others = manifest.stages
        if change == "preprocessing":
            stages = replace(resize, outputs=("tile",)), replace(network, inputs=("tile",)), *others
            manifest = replace(manifest, stages=stages)
        elif change == "columns":
            table = replace(manifest.inputs.table, columns=manifest.inputs.table.columns[::-1])
            manifest = replace(manifest, inputs=replace(manifest.inputs, table=table))
        with zipfile.ZipFile(full_bundle) as archive:
            files = {name: archive.read(name) for name in ("net.onnx", "risk.onnx")}
        write_bundle(file, manifest, files)
    with Bundle(full_path) as bundle, thin_path.open("wb") as file:
        copy_bundle(bundle, file, thin=True)
    return full_path, thin_path


@pytest.mark.parametrize(
    ("placement", "change", "failed_ids"),
    [
        ("split", "weights", []),
        ("cloud", "preprocessing", []),
        ("split", "preprocessing", ["replaced"]),
        ("split", "columns", ["row"]),
    ],
)
def test_queued_cases_are_listed_and_run_with_next_bundle(
    full_bundle, thin_bundle, image_paths, fault_proxy, tmp_path, placement, change, failed_ids
):
    reused_path = shutil.copy(image_paths[1], tmp_path / "reused.png")
    cases = [
        {"id": "kept", "image": str(image_paths[0]), "a": 1 if change != "columns" else None},
        {"id": "replaced", "image": str(reused_path)},
        {"id": "row", "a": 1, "b": 2},
    ]
    output = tmp_path / "out.jsonl"
    options = "-o", output, "--resume", "--retries=0", f"--placement={placement}", "--cloud"
    stream = "".join(json.dumps(case) + "\n" for case in [{"id": "invalid"}, *cases])
    fault_proxy.default_action = 503, {}, b""
    assert (
        run_cli("infer", thin_bundle, "-", *options, fault_proxy.url, input=stream).returncode == 1
    )
    listed = [*map(json.loads, run_cli("queue", output, in_process=True).stdout.splitlines())]
    assert [(case["id"], case["source"]) for case in listed] == [(c["id"], "stdin") for c in cases]

    full_path, thin_path = write_next_version(full_bundle, tmp_path, change)
    expected = {r.id: r for r in bcsdk.load(full_path).predict_many(cases)}
    save_image(make_tissue_image(0.9, 99), reused_path)
    with start_server(full_path) as server:
        completed = run_cli("infer", thin_path, "-", *options, server.url, input="")
    assert completed.returncode == bool(failed_ids), completed.stderr
    _, *results = map(json.loads, output.read_text().splitlines())
    assert sorted(result["id"] for result in results) == sorted(expected)
    for result in results:
        if result["id"] in failed_ids:
            assert result["error_code"] == "bundle_changed"
        else:
            assert result["probability"] == pytest.approx(expected[result["id"]].probability)
            assert (result["source"], result["model"]["version"]) == ("stdin", "2")
    assert not list(tmp_path.glob("*.queue*"))
