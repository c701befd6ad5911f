"""`bcsdk compile`."""

import os
import shlex
from typing import Any

import click

from bcsdk.cli import options
from bcsdk.codegen.compiler import COMPILED_PROFILES, CompileOptions, compile_bundle


@click.command()
@options.bundle_argument()
@click.option(
    "-o",
    "--output",
    "output_directory",
    type=options.PATH,
    required=True,
    metavar="DIRECTORY",
    help="The directory of the project: a new one, or one that this command wrote.",
)
@click.option(
    "--profile",
    type=click.Choice(COMPILED_PROFILES),
    help="balanced also stores the networks in INT16. Default: balanced if the bundle has it, and "
    "then the library runs exact on a CPU where that is faster.",
)
@options.decision_options
@click.option(
    "--name",
    metavar="NAME",
    help="Name the library and its functions NAME_model. Default: the bundle's name.",
)
@click.option(
    "--embed-weights",
    is_flag=True,
    help="Store the weights in the library. Default: a file that the library memory-maps.",
)
@options.allow_untrained_option
def compile_command(bundle_path: str, output_directory: str, **compile_options: Any) -> None:
    """Write a bundle as a CMake project: a C library that runs without Python.

    \b
    Example:
      bcsdk compile wdbc -o wdbc-c
      cmake -S wdbc-c -B build && cmake --build build
      build/predict cases.csv

    The library has the bundle's input checks, preprocessing, networks and decision.
    """
    project = compile_bundle(bundle_path, output_directory, CompileOptions(**compile_options))
    source, build = map(shlex.quote, (output_directory, os.path.join(output_directory, "build")))
    print(
        f"Wrote {output_directory}: the library {project.library_name}, profile {project.profile}, "
        f"{project.weights_bytes / 1e6:.1f} MB of weights"
    )
    if project.needs_opencv:
        print("It links the system's OpenCV (Debian: libopencv-imgproc-dev).")
    print(f"Build it with: cmake -S {source} -B {build} && cmake --build {build} -j 2")
