"""Small bundles that together have every stage kind that `bcsdk compile` supports."""

import csv
import io

import numpy as np
from msgspec.structs import replace
from sklearn.ensemble import RandomForestClassifier

from bcsdk import stages
from bcsdk.bundle import (
    FORMAT_VERSION,
    BalancedProfile,
    Column,
    Decision,
    ImageInput,
    InputSpec,
    Manifest,
    ModelCard,
    OperatingPoint,
    SelfTestCase,
    TableInput,
)
from bcsdk.bundle.writer import write_bundle
from bcsdk.engines.base import RuntimeOptions
from bcsdk.reasons import ReasonCode, format_reason
from bcsdk.runtime.model import create_local_model
from bcsdk_export.bundling.writer import create_in_memory_bundle
from bcsdk_export.forests import compile_forest
from bcsdk_export.synthetic import generate_breast
from support.ensemble import make_graph
from support.images import encode_image, make_noise
from support.tissue import make_tissue_image

HOSTILE_TEXT = '*/ "\\ ??/ %s%n\n#error ${x} @VERSION@ example_model é中'
POINTS = {"standard": OperatingPoint(0.5, (0.45, 0.55))}
SIZE = {"width": 32, "height": 32}


def create_stage(stage_class, inputs, outputs, **parameters):
    return stage_class(inputs=(*inputs.split(),), outputs=(*outputs.split(),), **parameters)


def _encode_array(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def _train_forest(rows, class_count=2):
    labels = np.argsort(np.argsort(np.nansum(rows, axis=1))) * class_count // len(rows)
    return compile_forest(
        RandomForestClassifier(8, min_samples_leaf=4, random_state=0).fit(rows, labels)
    )


def _write_with_self_test(path, files, image, **fields):
    defaults = {
        "format_version": FORMAT_VERSION,
        "name": path.stem,
        "version": "1",
        "classes": ("benign", "malignant"),
        "malignant": ("malignant",),
        "card": ModelCard(intended_use="tests", training_data="none"),
    }
    manifest = Manifest(**defaults | fields)
    files = files | {"test.png": encode_image(image, "PNG")}
    with create_in_memory_bundle(manifest, files) as bundle:
        model = create_local_model(bundle, RuntimeOptions(1, "onnxruntime"))
        expected = {model.rule: (*model.predict(files["test.png"]).probabilities.values(),)}
    case = SelfTestCase(image="test.png", expected=expected)
    with open(path, "wb") as file:
        write_bundle(file, replace(manifest, self_test=(case,)), files)
    return path


def _write_cases(directory, cases):
    """Write a table of dicts, whose `image` holds pixels, and return its path."""
    names = [*dict.fromkeys(name for case in cases for name in case)]
    with open(directory / "cases.csv", "w") as file:
        writer = csv.DictWriter(file, names)
        writer.writeheader()
        for index, case in enumerate(cases):
            if (pixels := case.get("image")) is not None:
                magic = "P6" if pixels.ndim == 3 else "P5"
                header = f"{magic} {pixels.shape[1]} {len(pixels)} {np.iinfo(pixels.dtype).max}\n"
                samples = pixels.astype(pixels.dtype.newbyteorder(">")).tobytes()
                (directory / f"{index}.pnm").write_bytes(header.encode() + samples)
                case = case | {"image": f"{index}.pnm"}
            writer.writerow(case)
    return directory / "cases.csv"


def _describe_box(*box):
    return dict(zip(("x", "y", "width", "height"), box, strict=True))


def write_histology_files(directory):
    """Write a bundle with two networks, a risk record and a balanced profile, and its cases."""
    rng = np.random.default_rng(0)
    subspace = np.float32([np.full(16, 0.5), np.full(16, 0.54), *rng.normal(0, 0.1, (5, 16))])
    matrices = {
        "early": rng.normal(0, 0.05, (4, 8)),
        "subspace": subspace * np.float32([[1], [0.5], *[[1]] * 5]),
        "color": rng.normal(0, 0.05, (6, 12)),
        "magnification": rng.normal(0, 0.05, (2, 16)),
    }
    for name in ("early", "color", "magnification"):
        matrices[name][1:] *= 3.1  # as with the other scores, some cases are then outliers
    record = np.array((*matrices.values(),), [(k, "f4", v.shape) for k, v in matrices.items()])
    files = {
        "a.onnx": make_graph(0),
        "b.onnx": make_graph(1),
        "risk.forest": _train_forest(rng.uniform(0, [3, 3, 40], (200, 3))),
        "subspace.npy": _encode_array(subspace),
        "record.npy": _encode_array(record),
    }
    columns = (
        Column(
            name="density",
            codes=(1, 2, 4),
            unknown_code=9,
            category_labels={"dense": 4},
            label_aliases=("finding",),
        ),
        Column(name="births", aliases=("parity",), training_range=(0, 5)),
        Column(name="bmi", training_range=(10, 60)),
    )
    graph = (
        create_stage(stages.TissueMask, "image", "tissue mask"),
        create_stage(stages.Macenko, "tissue mask", "normalized"),
        create_stage(stages.Resize, "normalized", "small", **SIZE),
        create_stage(stages.Tiles, "small normalized mask", "tiles"),
        create_stage(stages.ColorStatistics, "image", "colors"),
        create_stage(stages.StainOutlier, "image", "deviation", limit=0.15),
        create_stage(stages.Network, "small", "a features", file="a.onnx"),
        create_stage(stages.Network, "tiles", "b", file="b.onnx", tiled=True),
        create_stage(stages.Fuse, "a b", "fused", rule="entropy_f1", f1=((0.9, 0.8), (0.7, 0.6))),
        create_stage(
            stages.Fuse,
            "fused",
            "biopsy",
            rule="logistic",
            weights=(2.0,),
            bias=(0.0, 0.0),
            floor=0.01,
        ),
        create_stage(stages.FeatureOutlier, "features", "far", file="subspace.npy"),
        create_stage(stages.HistologyOutlier, "features colors", "unlike", file="record.npy"),
        create_stage(stages.Join, "deviation", "stain"),
        create_stage(stages.Recode, "table", "recoded", categories=((0, (4.0, 1.0)),), missing=3.0),
        create_stage(stages.TreeEnsemble, "recoded", "risk", file="risk.forest"),
        create_stage(
            stages.Sinkhorn,
            "biopsy risk",
            "final",
            image_prior=0.5,
            risk_prior=0.3,
            up=0.6,
            down=0.3,
        ),
    )
    decision = Decision(
        probabilities="final",
        operating_points=POINTS,
        members={"biopsy": "biopsy", HOSTILE_TEXT: "risk"},
        biopsy="biopsy",
        flags={
            "far": HOSTILE_TEXT,
            "unlike": format_reason(ReasonCode.FEATURE_OUTLIER),
            "stain": format_reason(ReasonCode.STAIN_OUTLIER),
        },
    )
    bundle_path = _write_with_self_test(
        directory / "slide.bcsdk",
        files,
        make_tissue_image(0.4, 99),
        name=f"1 {HOSTILE_TEXT}",
        classes=(HOSTILE_TEXT, "malignant"),
        inputs=InputSpec(
            ImageInput(subject="histology", color=True),
            TableInput(columns=columns, allow_missing=True),
        ),
        stages=graph,
        decisions={HOSTILE_TEXT: decision},
        balanced=BalancedProfile(
            margins={"a": {"a": 0.02, "far": 0.02, "unlike": 0.02}, "b": {"b": 0.01}}
        ),
    )
    images = [make_tissue_image(index / 11, index, 96, 64) for index in range(12)]
    images[0][:, 60:] = 240
    rows = [
        {"density": ("dense", 1, 2, 9)[i % 4], "parity": i % 7, "bmi": 3 * i + 8} for i in range(12)
    ]
    cases = [
        *({"image": image} | row for image, row in zip(images, rows, strict=True)),
        *({"image": image} for image in images[::2]),
        *rows[::3],
        {"image": images[1][..., ::-1]},
        {"image": images[2] * np.uint16(257)},
        {"image": images[3]} | _describe_box(5, 7, 70, 40),
        {"image": images[3]} | _describe_box(50, 7, 70, 40),
        {"image": images[4] * np.uint16(4)},
        {"image": images[5][..., 0]},
        {"image": images[6][:7]},
        {"image": make_noise((40, 40, 3), 20) + 230},
        {"density": 3},
        {"density": 9},
        {"bmi": 1e31},
    ]
    return bundle_path, _write_cases(directory, cases)


def write_mammography_files(directory):
    """Write a bundle of three classes for whole mammograms, and its cases."""
    rng = np.random.default_rng(0)
    graph = (
        create_stage(stages.SizeOutlier, "image", "side", min_side=100, max_side=300),
        create_stage(stages.BreastCrop, "image", "breast"),
        create_stage(stages.Morphology, "breast", "opened", operation="opening", radius=2),
        create_stage(
            stages.PillowResize, "opened", "small", method="bicubic", shorter_side=36, **SIZE
        ),
        create_stage(stages.LbpHistogram, "small", "texture", radii=(1.0, 2.5), cells=2),
        create_stage(stages.Network, "small", "cnn", file="cnn.onnx"),
        create_stage(stages.Join, "side", "size"),
        create_stage(stages.Join, "cnn texture", "joined"),
        create_stage(stages.Select, "joined", "selected", columns=(1, 4, 7, 30, 61)),
        create_stage(stages.TreeEnsemble, "selected", "first", file="first.forest"),
        create_stage(stages.TreeEnsemble, "selected", "second", file="second.forest"),
        create_stage(stages.Fuse, "first second", "fused", rule="weighted", weights=(0.3, 0.7)),
    )
    files = {"cnn.onnx": make_graph(2, channels=1)}
    for name in ("first", "second"):
        files[f"{name}.forest"] = _train_forest(rng.uniform(0, 0.6, (200, 5)), 3)
    decision = Decision(
        probabilities="fused",
        operating_points=POINTS,
        members={"first": "first", "second": "second"},
        max_spread=0.05,
        flags={"size": format_reason(ReasonCode.SIZE_OUTLIER)},
    )
    images = [generate_breast(130 + 30 * seed, 160 + 40 * seed, seed) for seed in range(6)]
    bundle_path = _write_with_self_test(
        directory / "film.bcsdk",
        files,
        images[0],
        classes=("normal", "in situ", "invasive"),
        malignant=("in situ", "invasive"),
        inputs=InputSpec(ImageInput(subject="mammogram", color=False, framing="whole")),
        stages=graph,
        decisions={"fused": decision},
    )
    images += [
        np.pad(images[1], 12, constant_values=255),
        images[2] * np.uint16(257),
        np.stack([images[3]] * 3, axis=2),
        make_noise((150, 150), 100) + 100,
        np.full((150, 150), 7, np.uint8),
    ]
    cases = [{"image": image} for image in images]
    return bundle_path, _write_cases(directory, [*cases, cases[0] | _describe_box(0, 0, 50, 50)])


def write_opencv_files(directory):
    """Write a bundle for lesion crops with every stage that calls OpenCV, and its cases."""
    graph = (
        create_stage(stages.Stretch, "image", "stretched"),
        create_stage(stages.TileGrid, "stretched", "grid", size=24, max_tiles_per_side=2),
        create_stage(stages.Clahe, "grid", "equalized", clip_limit=3.0, grid=2),
        create_stage(stages.Gaussian, "equalized", "smooth", sigma=0.8),
        create_stage(stages.Median, "smooth", "denoised", radius=1),
        create_stage(stages.Resize, "denoised", "small", method="area", **SIZE),
        create_stage(stages.Network, "small", "cnn", file="cnn.onnx"),
    )
    bundle_path = _write_with_self_test(
        directory / "crop.bcsdk",
        {"cnn.onnx": make_graph(2, channels=1)},
        make_noise((60, 60), 100) + 100,
        inputs=InputSpec(
            ImageInput(subject="mammogram", color=False, framing="crop", box_margin=0.25)
        ),
        stages=graph,
        decisions={"cnn": Decision(probabilities="cnn", operating_points=POINTS)},
    )
    whole = {"image": generate_breast(200, 260, 0)}
    boxes = (10, 80, 30, 42), (0, 100, 90, 70), (20, 120, 12, 12)
    return bundle_path, _write_cases(
        directory, [whole, *(whole | _describe_box(*b) for b in boxes)]
    )
