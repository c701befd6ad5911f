"""Builds the projects of `bcsdk compile` without compiling the kernels again.

A compiler launcher copies each kernel's object file from the build of `make native`, `make
sanitize` or `make aarch64`. The project's own CMake code, generated code and link step are real.
"""

import json
import subprocess
from pathlib import Path

import pytest

BUILD_DIRECTORY = Path(__file__).parents[2] / "build"
EMULATORS = {
    "native": [],
    "sanitize": [],
    "aarch64": ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"],
}

# CMake ends each command with: -MF DEPENDENCIES -o OBJECT -c SOURCE
_LAUNCHER = """#!/bin/bash
object=${@: -3:1}
[[ ${@: -1} =~ /kernels/(src|simd)/ ]] || exec "$@"
[[ $object =~ (_baseline|_avx[0-9a-z]*|_neon)?(\\.dir/.*) ]]
prebuilt=kernels/native/CMakeFiles/bcsdk_kernels${BASH_REMATCH[1]}${BASH_REMATCH[2]}
cp "%s/$prebuilt" "$object" && touch "${@: -5:1}"
"""
_SANITIZER_FLAGS = "-fsanitize=address,undefined -fno-sanitize-recover=all"


def run_checked(*command, **options):
    """Run a command that must succeed, and return its output."""
    completed = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert completed.returncode == 0, completed.stderr
    return completed.stdout


def build_project(source_directory, build_directory, target="native", *cmake_options):
    """Configure and build a project, with warnings as errors. Skip unless `make target` has run."""
    if not any((BUILD_DIRECTORY / target).glob("kernels/native/libbcsdk_kernels.*")):
        pytest.skip(f"`make {target}` has not run")
    build_directory.mkdir(parents=True)
    launcher = build_directory / "launcher"
    launcher.write_text(_LAUNCHER % (BUILD_DIRECTORY / target))
    launcher.chmod(0o755)
    flags = _SANITIZER_FLAGS if target == "sanitize" else ""
    options = {
        "BUILD_TYPE": "None",  # no optimization
        "CXX_COMPILER_LAUNCHER": launcher,
        "C_FLAGS": f"{flags} -Wall -Wextra -Werror",
        "CXX_FLAGS": flags,
    }
    if target == "aarch64":
        options["TOOLCHAIN_FILE"] = source_directory / "cmake/aarch64.cmake"
    definitions = [f"-DCMAKE_{name}={value}" for name, value in options.items()]
    run_checked(
        "cmake", "-S", source_directory, "-B", build_directory, *definitions, *cmake_options
    )
    run_checked("cmake", "--build", build_directory)
    return build_directory


def run_predict(build_directory, *arguments, target="native"):
    """Run `predict`, and return its CompletedProcess with the parsed lines as `results`."""
    command = [*EMULATORS[target], build_directory / "predict", *map(str, arguments)]
    completed = subprocess.run(command, capture_output=True, text=True)
    assert "Sanitizer" not in completed.stderr and "runtime error" not in completed.stderr
    completed.results = [json.loads(line) for line in completed.stdout.splitlines()]
    return completed


def assert_same_results(actual_results, expected_results, tolerance=1e-4):
    """Compare the lines of `predict` with `bcsdk.Result` objects."""
    for actual, expected in zip(actual_results, expected_results, strict=True):
        assert actual.get("error_code") == expected.error_code, (actual, expected.error)
        if expected.error:
            assert expected.error.endswith(actual["error"])  # after the case's location
            continue
        for key in ("label", "review", "reasons", "reason_codes", "warning_codes"):
            assert actual[key] == getattr(expected, key), (key, actual, expected)
        assert actual["probability"] == pytest.approx(expected.probability, abs=tolerance)
        assert actual["probabilities"] == pytest.approx(expected.probabilities, abs=tolerance)
        assert actual["members"] == pytest.approx(expected.members, abs=tolerance)
