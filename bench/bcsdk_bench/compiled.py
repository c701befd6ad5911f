"""A compiled bundle against the Python runtime and ncnn: `python -m bcsdk_bench.compiled`."""

import json
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click
import numpy as np
from PIL import Image

import bcsdk
from bcsdk.bundle import Bundle
from bcsdk.codegen.compiler import COMPILED_PROFILES, CompileOptions, compile_bundle
from bcsdk.images import read_image
from bcsdk.reporting.text import align_columns
from bcsdk.runtime.model import Model
from bcsdk.runtime.self_test_cases import get_self_test_cases
from bcsdk.stages import Network
from bcsdk.stages.graph import select_stages
from bcsdk.system.packages import is_installed
from bcsdk_bench.measurement.process import measure_process
from bcsdk_bench.measurement.timing import ROUND_COUNT, TimedCall, format_seconds, time_calls

_ROUND_SECONDS = 0.2


def write_case(bundle: Bundle, image_path: str | None, directory: Path) -> tuple[Path, Any]:
    """Write the image, or else the first self-test case. Return its path and its decoded form."""
    case = {"image": image_path} if image_path else get_self_test_cases(bundle)[0]
    if isinstance(source := case.get("image"), str | bytes):
        pixels = read_image(source)
        Image.fromarray(pixels).save(path := directory / "case.pnm", "PPM")
        return path, pixels
    path = directory / "case.csv"
    path.write_text("".join(",".join(map(str, line)) + "\n" for line in (case, case.values())))
    return path, case


def create_ncnn_call(graph: bytes, directory: Path) -> TimedCall:
    """Convert a network with pnnx, from its first convolution on. Return a call on one image."""
    import ncnn
    import onnx
    import pnnx

    model = onnx.shape_inference.infer_shapes(onnx.load_from_string(graph), data_prop=True)
    first_input = next(node for node in model.graph.node if node.op_type == "Conv").input[0]
    model = onnx.utils.Extractor(model).extract_model([first_input], [model.graph.output[0].name])
    shape = [axis.dim_value for axis in model.graph.input[0].type.tensor_type.shape.dim[1:]]
    onnx.save(model, directory / "network.onnx")
    command = [
        pnnx.EXEC_PATH,
        "network.onnx",
        f"inputshape={[1, *shape]}".replace(" ", ""),
        "fp16=0",
    ]
    subprocess.run(command, cwd=directory, check=True, capture_output=True)
    network = ncnn.Net()
    network.opt.num_threads = 1
    network.opt.use_vulkan_compute = False
    network.load_param(str(directory / "network.ncnn.param"))
    network.load_model(str(directory / "network.ncnn.bin"))
    image = ncnn.Mat(np.random.default_rng(0).normal(size=shape).astype(np.float32)).clone()

    def run_network() -> None:
        with network.create_extractor() as extractor:
            if extractor.input("in0", image) or extractor.extract("out0")[0]:
                raise bcsdk.Error("ncnn cannot run the converted network")

    return run_network


def measure_latencies(command: list[str], calls: dict[str, TimedCall]) -> dict[str, float]:
    """Return the median seconds per case of `command` and of `calls`, run round-robin."""
    samples: dict[str, list[float]] = {}
    for _ in range(ROUND_COUNT):
        seconds = time_calls(calls, _ROUND_SECONDS)
        repeat_count = max(3, int(_ROUND_SECONDS / min(seconds.values())))
        output = subprocess.check_output([*command, "--repeat", str(repeat_count)])
        for name, value in (seconds | {"compiled": json.loads(output)["seconds"]}).items():
            samples.setdefault(name, []).append(value)
    return {name: statistics.median(values) for name, values in samples.items()}


def compare_runtimes(
    bundle: Bundle, model: Model, program: Path, image_path: str | None, directory: Path
) -> Iterator[list[str]]:
    """Yield a table row for each measure, with one thread."""

    def format_row(
        name: str, value: float, peer: float, format_value: Callable[[float], str] = format_seconds
    ) -> list[str]:
        return [name, format_value(value), format_value(peer), f"{peer / value:.1f}x"]

    case_path, case = write_case(bundle, image_path, directory)
    command = [str(program), str(case_path)]
    infer = [
        "-m",
        "bcsdk",
        "infer",
        bundle.origin,
        str(case_path),
        "--threads",
        "1",
        "--allow-untrained",
        "--profile",
        model.profile,
    ]
    runs = [(measure_process(command, is_python=False), measure_process(infer)) for _ in range(5)]
    (start, _, memory), (python_start, _, python_memory) = np.median(runs, axis=0)
    yield format_row("start to first result, against infer", start, python_start)
    yield format_row("peak memory, against infer", memory, python_memory, "{:.0f} MB".format)

    calls: dict[str, TimedCall] = {"Model.predict": lambda: model.predict(case)}
    stages = select_stages(bundle.manifest.stages, bundle.manifest.get_decision().value_names)
    networks = [stage for stage in stages if isinstance(stage, Network)]
    if bundle.manifest.inputs.image and len(networks) == 1 and is_installed("ncnn"):
        calls["ncnn's network alone"] = create_ncnn_call(
            bundle.read_file(networks[0].file), directory
        )
    latencies = measure_latencies(command, calls)
    for name in calls:
        yield format_row(f"one case, against {name}", latencies["compiled"], latencies[name])


@click.command()
@click.argument("bundle_path", metavar="BUNDLE")
@click.argument("image_path", metavar="[IMAGE]", required=False)
@click.option(
    "-o", "--output", "directory", type=Path, required=True, help="Keeps the project and its build."
)
@click.option("--profile", type=click.Choice(COMPILED_PROFILES))
def main(bundle_path: str, image_path: str | None, directory: Path, profile: str | None) -> None:
    """Compile and build BUNDLE, and measure it on IMAGE or on its first self-test case.

    A bundle with one network is also compared with ncnn, if the `ncnn` extra is installed.
    """
    project = compile_bundle(bundle_path, directory, CompileOptions(profile, allow_untrained=True))
    build_directory = directory / "build"
    for arguments in (["-S", directory, "-B", build_directory], ["--build", build_directory]):
        subprocess.run(["cmake", *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)
    program = build_directory / "predict"
    model = bcsdk.load(bundle_path, threads=1, profile=profile, allow_untrained=True)
    print(
        f"{model.profile}: {program.stat().st_size / 1e6:.2f} MB of code and "
        f"{project.weights_bytes / 1e6:.2f} MB of weights"
    )
    with Bundle(bundle_path) as bundle, tempfile.TemporaryDirectory() as scratch_directory:
        rows = compare_runtimes(bundle, model, program, image_path, Path(scratch_directory))
        print(align_columns([["measure", "compiled", "peer", "ratio"], *rows]))


if __name__ == "__main__":
    main()
