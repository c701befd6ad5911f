"""`bcsdk export`: import a model into a bundle, or export a bundle's members."""

import zipfile
from pathlib import Path

import click

from bcsdk.bundle.archive import MANIFEST_NAME, resolve_bundle_path
from bcsdk.bundle.manifest import Manifest
from bcsdk.cli import options
from bcsdk.errors import UsageError, require_extra
from bcsdk.inputs.tables.binding import format_names
from bcsdk.reporting.text import align_columns
from bcsdk_export.bundling.member_export import export_members
from bcsdk_export.cli.paths import validate_paths
from bcsdk_export.common.config import ConfigError, read_toml
from bcsdk_export.common.threads import limit_threads
from bcsdk_kernels import available_threads

EXPORT_FORMATS = ("onnx", "openvino", "treelite")


@click.command()
@click.argument(
    "model_path",
    metavar="[MODEL]",
    type=options.PATH,
    required=False,
    help="A LightGBM, XGBoost, ONNX or torch.export file; with --to, a bundle.",
)
@click.option(
    "-o",
    "--output",
    "output_path",
    metavar="BUNDLE",
    type=options.PATH,
    required=True,
    help="The bundle to write; with --to, a directory.",
)
@click.option(
    "--spec",
    "spec_path",
    metavar="FILE.toml",
    type=options.PATH,
    help="The model's classes, inputs and members.",
)
@click.option(
    "--trained-on",
    "data_path",
    metavar="DATA",
    type=options.PATH,
    help="The model's training data, to check the spec and to flag outliers for review.",
)
@click.option(
    "--to",
    "export_format",
    type=click.Choice(EXPORT_FORMATS),
    help="Write a bundle's members in this format.",
)
@options.threads_option
def export_command(
    model_path: str | None,
    output_path: str,
    spec_path: str | None,
    data_path: str | None,
    export_format: str | None,
    threads: int | None,
) -> None:
    """Make a bundle of a model trained elsewhere, or write a bundle's members for other tools.

    \b
    Examples:
      bcsdk export lightgbm.txt -o model.bcsdk
      bcsdk export network.onnx --spec network.toml -o model.bcsdk --trained-on slides/
      bcsdk export --spec ensemble.toml -o model.bcsdk
      bcsdk export model.bcsdk --to openvino -o ir/    then: benchmark_app -m ir/resnet50.xml

    A LightGBM or XGBoost file needs no spec. Without `classes` from one, its labels are class_0 and
    class_1, unless it is a WDBC model. An ONNX file or a torch.export program requires a spec:

    \b
      classes = ["benign", "malignant"]    # in the order of the model's outputs
      output = "logits"                    # or "probabilities"
      [image]                              # for a tabular model: [table], with columns = [...]
      subject = "histology"
      resize = "pillow_bilinear"
      channels = "rgb"
      range = [0, 1]
      mean = [0.485, 0.456, 0.406]
      std = [0.229, 0.224, 0.225]

    --to writes every member. With openvino, forests are written as Treelite checkpoints; with
    treelite, networks are written as ONNX. manifest.json describes each member's inputs and how the
    outputs are fused.
    """
    if export_format:
        if not model_path or spec_path or data_path:
            raise UsageError("--to requires a bundle, and does not accept --spec or --trained-on")
        click.echo(align_columns(export_members(model_path, export_format, Path(output_path))))
        return
    if model_path and model_path.endswith(".toml"):
        raise UsageError(f"{model_path} is a spec; pass it with --spec")
    if model_path and _is_bundle(resolve_bundle_path(model_path)):
        raise UsageError(
            f"{model_path} is a bundle; pass --to with one of {', '.join(EXPORT_FORMATS)}"
        )
    if spec_path and Path(spec_path).is_dir():
        raise UsageError(f"--spec {spec_path} is a directory; pass a TOML file")
    validate_paths(filter(None, (model_path, spec_path, data_path)), output_path)
    with require_extra("train", "exporting a model"), limit_threads(threads or available_threads()):
        manifest = _import_model(model_path, spec_path, data_path, output_path)
    click.echo(f"Wrote {output_path}\n{_format_summary(manifest)}")
    click.echo("\n".join(manifest.card.notes), err=True)


def _is_bundle(path: str) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return MANIFEST_NAME in archive.namelist()
    except OSError, zipfile.BadZipFile:
        return False


def _import_model(
    model_path: str | None, spec_path: str | None, data_path: str | None, output_path: str
) -> Manifest:
    # These require the train extra, and must load after the thread limit is set.
    from bcsdk_export.bundling.writer import export_bundle
    from bcsdk_export.importers.assembly import assemble_bundle
    from bcsdk_export.importers.spec import (
        ExportSpec,
        convert_section,
        resolve_members,
        sanitize_name,
    )
    from bcsdk_export.importers.training_data import add_mammogram_size_check, apply_training_data

    try:
        spec = convert_section(read_toml(spec_path) if spec_path else {}, ExportSpec)
        members = resolve_members(spec, model_path, Path(spec_path or "").parent)
        validate_paths([member.file for member in members], output_path)
        result = assemble_bundle(spec, members, sanitize_name(Path(output_path).stem))
        if data_path:
            result = apply_training_data(result, data_path)
        add_mammogram_size_check(result)
    except ConfigError as error:
        prefix = spec_path or "the model requires --spec FILE.toml (see `bcsdk export --help`)"
        raise UsageError(f"{prefix}: {error}") from None
    with export_bundle(result, output_path) as bundle:
        return bundle.manifest


def _format_summary(manifest: Manifest) -> str:
    marked = set() if manifest.card.classes_assumed else {*manifest.malignant} - {"malignant"}
    classes = [f"{name} (malignant)" if name in marked else name for name in manifest.classes]
    rows = [("classes", ", ".join(classes))]
    if image := manifest.inputs.image:
        rows.append(("image", image.format_summary()))
    if table := manifest.inputs.table:
        rows.append(("columns", format_names([column.name for column in table.columns], 4)))
    differences = ", ".join(
        f"{difference:.0e} on {engine}"
        for engine, difference in manifest.card.training["largest_difference"].items()
    )
    rows += [("rules", ", ".join(manifest.decisions)), ("differs from the source by", differences)]
    return align_columns(rows, "  ")
