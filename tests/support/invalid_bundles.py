"""Bundles with valid checksums and invalid manifests."""

import hashlib
import io
import json
import zipfile

import cv2
import msgspec
import numpy as np

import bcsdk
from bcsdk.bundle.archive import resolve_bundle_path
from bcsdk.bundle.manifest import FORMAT_VERSION, Manifest
from bcsdk.runtime.early_exit.eligibility import compute_model_hash
from bcsdk_export.synthetic import generate_breast, stained_tissue
from support.ensemble import make_graph
from support.tables import WDBC

EXTREME_NUMBERS = [
    0,
    1,
    -1,
    2,
    3,
    24,
    255,
    4096,
    2**31,
    2**63,
    -(2**63),
    0.5,
    1e-300,
    1e300,
    -1e300,
]
TISSUE = stained_tissue(70, 70, 0)


def create_stage(kind, inputs, outputs, **fields):
    return {"kind": kind, "inputs": inputs.split(), "outputs": outputs.split(), **fields}


def to_npy(array):
    np.save(file := io.BytesIO(), np.float32(array))
    return file.getvalue()


def create_manifest(inputs, stages, **decision):
    points = {"standard": {"threshold": 0.5, "review": [0.4, 0.6]}}
    return {
        "format_version": FORMAT_VERSION,
        "name": "mutant",
        "version": "1",
        "classes": ["benign", "malignant"],
        "malignant": ["malignant"],
        "inputs": inputs,
        "stages": stages,
        "decisions": {"rule": {"operating_points": points, "max_spread": 0.3, **decision}},
        "card": {"intended_use": "tests", "training_data": "none"},
    }


def create_table_model():
    with zipfile.ZipFile(resolve_bundle_path("wdbc")) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    return json.loads(files.pop("manifest.json")), files, [WDBC.data[0], 9 * WDBC.data[20]]


def create_mammogram_model():
    age = {"name": "age", "low": 18, "high": 120, "edges": [50], "codes": [1, 2]}
    columns = [
        {"name": "group", "codes": [1, 2], "unknown": 9, "words": {"old": 2}, "measure": age},
        {"name": "size", "usual": [0, 9]},
    ]
    image = {"subject": "mammogram", "colour": False, "framing": "whole", "sides": [99, 200]}
    stages = [
        create_stage("odd_size", "image", "side", least=50, most=300),
        create_stage("breast", "image", "breast", opening=0.02),
        create_stage("stretch", "breast", "stretched"),
        create_stage("gaussian", "stretched", "smooth", sigma=1.0),
        create_stage("median", "smooth", "median", radius=1),
        create_stage("clahe", "median", "normalized", clip_limit=2.0, grid=4),
        create_stage(
            "morphology", "normalized", "hat", operation="top_hat", radius=3, footprint="disk"
        ),
        create_stage(
            "lbp_histogram", "hat", "lbp", points=8, radii=[1.0], method="uniform", cells=1
        ),
        create_stage("resize", "normalized", "small", width=32, height=32, method="area"),
        create_stage("join", "side", "outlier"),
        create_stage("network", "small", "net features", file="net.onnx", tiled=False),
        create_stage("join", "features lbp", "joined"),
        create_stage("select", "joined", "selected", columns=[0, 17]),
        create_stage("estimate", "selected", "linear", file="linear.npy", logs=0),
        create_stage(
            "fuse", "net linear", "image_model", rule="weighted", weights=[1, 2], floor=0.01
        ),
        create_stage("estimate", "table", "risk", file="linear.npy"),
        create_stage(
            "sinkhorn",
            "image_model risk",
            "fused",
            image_prior=0.4,
            risk_prior=0.1,
            up=0.3,
            down=0.1,
        )
        | {"cost": {"reg": 0.15, "blend": 0.1, "false_negative": 1.8}},
    ]
    manifest = create_manifest(
        {"image": image, "table": {"columns": columns, "blanks": True}},
        stages,
        probabilities="fused",
        members={"image": "image_model", "risk": "risk"},
        biopsy="image",
        flags={"outlier": "size outlier"},
    )
    files = {"net.onnx": make_graph(0, channels=1), "linear.npy": to_npy([[0, 0.1]] * 3)}
    row = {"age": 60, "size": 3}
    return (
        manifest,
        files,
        [{"image": generate_breast(128, 160, 0), **row}, {"group": "old", "size": 1}],
    )


def create_histology_model():
    stages = [
        create_stage("tile_grid", "image", "grid", size=32, most=2),
        create_stage(
            "tissue_mask", "grid", "clean mask", glass_level=215, radius=2, least_tissue=0.01
        ),
        create_stage(
            "macenko",
            "clean mask",
            "normalized",
            eosin=[0.1, 1, 0.1],
            max_concentrations=[1.5, 0.8],
        ),
        create_stage("resize", "normalized", "small", width=32, height=32),
        create_stage("tiles", "small normalized mask", "tiles", least_tissue=0.1),
        create_stage("network", "tiles", "first features", file="net.onnx", tiled=True),
        create_stage("network", "small", "second", file="other.onnx"),
        create_stage("distance", "features", "distance", file="center.npy"),
        create_stage("estimate", "features first", "estimate", file="estimate.npy", logs=1),
        create_stage("fuse", "first second", "fused", rule="logistic", weights=[1, 1], bias=[0, 0]),
    ]
    manifest = create_manifest(
        {"image": {"subject": "histology", "colour": True}},
        stages,
        probabilities="fused",
        members={"first": "first", "second": "second"},
        flags={"distance": "outlier"},
    )
    early_exit = {"estimates": {"second": "estimate"}, "skipped": ["second"], "guard": "distance"}
    early_exit |= {"errors": [[0.1, -0.1]], "expected": [0, 0], "tolerance": 99, "closed": False}
    manifest["fast"] = {"rule": "rule", "operating_point": "standard", "exits": [early_exit]}
    manifest["fast"] |= {"halvings": {"jpeg": 1}, "bound": 0.99, "student": False}
    manifest["self_test"] = [{"image": "test.png"}]
    files = {"net.onnx": make_graph(0), "other.onnx": make_graph(1)}
    files |= {"center.npy": to_npy(np.zeros((3, 16))), "estimate.npy": to_npy([[0, 0.5]] * 19)}
    files["test.png"] = cv2.imencode(".png", TISSUE[..., ::-1])[1].tobytes()
    return manifest, files, [TISSUE, TISSUE[:40]]


MODELS = {
    "table": create_table_model,
    "mammogram": create_mammogram_model,
    "histology": create_histology_model,
}


def write_raw_bundle(path, manifest, files):
    """Write a bundle with valid checksums and, if the manifest parses, a valid model hash."""
    entries = {
        n: {"size": len(d), "sha256": hashlib.sha256(d).hexdigest()} for n, d in files.items()
    }
    manifest = {**manifest, "files": entries}
    try:
        if (parsed := msgspec.convert(manifest, Manifest)).fast:
            manifest["fast"] = {**manifest["fast"], "seal": compute_model_hash(parsed)}
    except msgspec.ValidationError:
        pass
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in {"manifest.json": json.dumps(manifest), **files}.items():
            archive.writestr(name, data)
    return path


def _iter_entries(value):
    for key in value if isinstance(value, dict) else range(min(len(value), 20)):
        if key not in ("card", "files", "aliases", "headerless", "row", "kind"):
            yield value, key
            if isinstance(value[key], dict | list):
                yield from _iter_entries(value[key])


def mutate_manifest(manifest, rng):
    """Return a copy with one or two values made extreme, substituted, repeated or deleted."""
    manifest = json.loads(json.dumps(manifest))
    for _ in range(rng.choice([1, 1, 2])):
        entries = list(_iter_entries(manifest))
        parent, key = rng.choice(entries)
        value = parent[key]
        if isinstance(value, bool):
            parent[key] = not value
        elif isinstance(value, int | float):
            parent[key] = rng.choice(EXTREME_NUMBERS)
        elif isinstance(value, str):
            names = [name for s in manifest.get("stages", ()) for name in s.get("outputs", ())]
            peers = [p[k] for p, k in entries if k == key and isinstance(p[k], str)]
            parent[key] = rng.choice(rng.choice([peers, [*names, "image", "table"]]))
        elif isinstance(value, list):
            parent[key] = rng.choice([value[1:], value[:-1], value[::-1], value * 2, value * 99])
        else:
            del parent[key]
    return manifest


def get_outcome(path, cases, profile=None):
    """Return "rejected" on a bcsdk error. Otherwise check the outputs, and return the profile."""
    try:
        model = bcsdk.load(path, threads=1, profile=profile)
        results = [*model.predict_many(cases), model.predict(cases[0])]
    except bcsdk.Error:
        return "rejected"
    for result in results:
        assert result.error or all(0 <= p <= 1 + 1e-4 for p in result.probabilities.values())
    return model.profile
