"""Checks a bundle on the native engine, selects its profile, and writes its project."""

import functools
import os
from pathlib import Path
from typing import NamedTuple

from bcsdk.bundle import Bundle, wrap_bundle_errors
from bcsdk.codegen.c_source import to_identifier
from bcsdk.codegen.definition import DefinitionBuilder, ModelDefinition
from bcsdk.codegen.project import assemble_project, validate_output_directory, write_project
from bcsdk.codegen.stage_calls import OPENCV, get_kernel_families
from bcsdk.engines import native
from bcsdk.engines.base import RuntimeOptions, Session, UnsupportedGraphError
from bcsdk.engines.native.compiler import compile_plan
from bcsdk.errors import BundleError, UsageError, log_warning, validate_choice
from bcsdk.runtime.early_exit.balanced import BalancedRunner, find_margin_failure
from bcsdk.runtime.model import CLASSES_ASSUMED_WARNING
from bcsdk.runtime.pipeline import ExactRunner
from bcsdk.runtime.self_test_cases import find_engine_failure
from bcsdk.stages import BuildContext, Stage, StageFunction

COMPILED_PROFILES = ("exact", "balanced")


class CompileOptions(NamedTuple):
    """The options of `bcsdk compile`. None selects the bundle's default."""

    profile: str | None = None
    rule: str | None = None
    operating_point: str | None = None
    name: str | None = None
    embed_weights: bool = False
    allow_untrained: bool = False


class CompiledProject(NamedTuple):
    """A summary of what `compile_bundle` wrote."""

    library_name: str
    profile: str
    weights_bytes: int
    needs_opencv: bool


def compile_bundle(
    bundle_path: str | os.PathLike[str],
    output_directory: str | os.PathLike[str],
    options: CompileOptions,
) -> CompiledProject:
    """Write the CMake project of a bundle. Nothing is written unless it passes its self-test."""
    validate_choice("the profile", options.profile or "exact", COMPILED_PROFILES)
    validate_output_directory(Path(output_directory))
    with Bundle(bundle_path) as bundle:
        if bundle.manifest.card.untrained and not options.allow_untrained:
            raise BundleError(f"{bundle.origin} is untrained; train the recipe on data first")
        if bundle.manifest.card.classes_assumed:
            log_warning("warning: %s", CLASSES_ASSUMED_WARNING)
        library_name = create_library_name(options.name or bundle.manifest.name)
        if options.profile == "balanced" and not bundle.manifest.balanced:
            raise UsageError(
                "this bundle has no balanced profile; use exact, or `bcsdk optimize` it"
            )
        with wrap_bundle_errors(bundle.origin):
            definition, profile = _translate_bundle(bundle, options)
    files = assemble_project(definition, library_name, options.embed_weights)
    write_project(Path(output_directory), files)
    weights_bytes = sum(map(len, definition.weights))
    return CompiledProject(
        library_name, profile, weights_bytes, OPENCV in definition.kernel_families
    )


def create_library_name(name: str) -> str:
    """Return the C prefix for a model. Its suffix avoids the names of system headers."""
    identifier = to_identifier(name)
    is_valid = identifier[:1].isalpha() and identifier != "bcsdk"  # bcsdk_model is a kernel type
    return f"{identifier}_model" if is_valid else f"m{identifier}_model"


def _translate_bundle(bundle: Bundle, options: CompileOptions) -> tuple[ModelDefinition, str]:
    """Return the definition and its profile, once the plans that it holds have passed the tests."""

    @functools.cache
    def get_plan(file: str, int16: bool) -> memoryview:
        return compile_plan(bundle.read_file(file), int16)

    def build_stage(stage: Stage, int16: bool = False) -> StageFunction:
        runtime_options = RuntimeOptions(threads=1, engine="native", int16=int16)

        def open_session(file: str, _: bool) -> Session:
            return native.open_compiled(get_plan(file, int16), runtime_options)

        get_kernel_families(stage)
        try:
            return stage.build(BuildContext(runtime_options, bundle.read_file, open_session))
        except UnsupportedGraphError as error:
            raise BundleError(f"stage {stage.name} cannot be compiled: {error}") from None

    manifest = bundle.manifest
    runner = ExactRunner(manifest, build_stage, options.rule, options.operating_point)
    if manifest.self_test and (failure := find_engine_failure(bundle, runner)):
        raise BundleError(failure)
    margins = None
    is_faster = manifest.balanced is not None and manifest.balanced.is_faster
    if options.profile == "balanced" or (options.profile is None and is_faster):
        balanced_runner = BalancedRunner(runner, functools.partial(build_stage, int16=True))
        failure = find_margin_failure(bundle, balanced_runner)
        if failure and options.profile:
            raise BundleError(f"{failure}; use --profile exact")
        if failure:
            log_warning("compiling exact: %s", failure)
        elif balanced_runner.margins.networks:
            margins = balanced_runner.margins
    builder = DefinitionBuilder(bundle, runner, margins, get_plan)
    return builder.build(forces_int16=bool(options.profile)), "balanced" if margins else "exact"
