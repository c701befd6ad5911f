"""What `bcsdk compile` writes and rejects. No test here needs a C compiler."""

import typing

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from bcsdk import stages
from bcsdk.bundle import Bundle, ModelCard
from bcsdk.codegen.c_source import format_value
from bcsdk.codegen.compiler import create_library_name
from support.bundle_edits import rewrite_bundle
from support.bundles import create_color_graph, write_image_bundle, write_self_test_bundle
from support.cli import run_cli
from support.stage_bundles import create_stage


def run_compile(bundle_path, directory, *options):
    return run_cli("compile", bundle_path, "-o", directory, *options, in_process=True)


def read_files(directory):
    return {p.relative_to(directory): p.read_bytes() for p in directory.rglob("*") if p.is_file()}


@given(st.text())
def test_text_is_escaped_and_names_are_identifiers(text):
    literal = format_value(text)
    assert literal.isascii() and literal.isprintable() and not {'"', "?"} & {*literal[1:-1]}
    assert literal[1:-1].encode().decode("unicode_escape").encode("latin-1") == text.encode()
    name = create_library_name(text)
    assert name.isascii() and name.isidentifier() and name[0].isalpha()


def test_library_name_differs_from_kernel_type():
    assert create_library_name("BCSDK") == "mbcsdk_model"


def test_project_is_reproducible_and_has_only_needed_kernels(tmp_path):
    for name in "ab":
        assert (
            "the library wdbc_model, profile exact" in run_compile("wdbc", tmp_path / name).stdout
        )
    files = read_files(tmp_path / "a")
    assert files == read_files(tmp_path / "b")
    sources = {path.name for path in files if path.suffix == ".cpp"}
    assert "forest.cpp" in sources
    assert sources.isdisjoint({"macenko.cpp", "jpeg.cpp", "opencv.cpp"})


def test_second_run_replaces_only_generated_files(tmp_path):
    run_compile("wdbc", tmp_path / "out", "--name", "First")
    (tmp_path / "out/notes.txt").write_text("mine")
    (tmp_path / "outside.txt").write_text("mine")
    with open(tmp_path / "out/generated-files.txt", "a") as file:
        file.write("../outside.txt\n")
    assert run_compile("wdbc", tmp_path / "out", "--operating-point", "screening").returncode == 0
    assert not [*tmp_path.rglob("first_model*")]
    assert '"screening"' in (tmp_path / "out/src/wdbc_model.c").read_text()
    assert (tmp_path / "out/notes.txt").exists() and (tmp_path / "outside.txt").exists()
    completed = run_compile("wdbc", tmp_path)
    assert completed.returncode == 2
    assert "is not empty" in completed.stderr


def write_unsupported_graph(path):
    graph = create_color_graph()
    graph.graph.node[-1].op_type = "Hardmax"
    return write_image_bundle(path, graph)


def write_estimator(path):
    def add_estimator(manifest):
        estimator = create_stage(stages.LinearEstimator, "net", "estimate", file="net.onnx")
        decision = replace(manifest.decisions["net"], probabilities="estimate")
        return replace(manifest, stages=(*manifest.stages, estimator), decisions={"net": decision})

    return rewrite_bundle(write_image_bundle(path), path, add_estimator)


UNTRAINED_CARD = ModelCard(intended_use="tests", training_data="none", untrained=True)


@pytest.mark.parametrize(
    ("write_bundle", "options", "message"),
    [
        (write_unsupported_graph, (), "Hardmax"),
        (write_estimator, (), "is of the kind estimate, which cannot be compiled"),
        (lambda path: write_self_test_bundle(path, error=0.1), (), "self-test case 1 failed"),
        (lambda path: write_image_bundle(path, card=UNTRAINED_CARD), (), "is untrained"),
        (write_image_bundle, ("--profile", "balanced"), "has no balanced profile"),
        (write_image_bundle, ("--profile", "fast"), "'fast' is not one of"),
        (write_image_bundle, ("--rule", "sum"), "the rule must be one of net"),
    ],
)
def test_unsupported_bundle_is_rejected_by_name(tmp_path, write_bundle, options, message):
    completed = run_compile(write_bundle(tmp_path / "model.bcsdk"), tmp_path / "out", *options)
    assert completed.returncode == 2
    assert message in completed.stderr
    assert not (tmp_path / "out").exists()


def test_fixtures_cover_every_stage_kind_of_exact_profile(get_project):
    covered_kinds = {stages.LinearEstimator}  # which only the fast profile has
    for name in ("histology", "mammography", "opencv"):
        with Bundle(get_project(name).bundle_path) as bundle:
            covered_kinds.update(map(type, bundle.manifest.stages))
    assert covered_kinds == set(typing.get_args(stages.AnyStage))
