"""`bcsdk explain`."""

import sys
from typing import Any

import click
import msgspec

from bcsdk.cli import options
from bcsdk.cli.commands.infer import report_failures
from bcsdk.explain.explainer import DEFAULT_MAX_SIDE, ExplainOptions, load_explainer
from bcsdk.explain.report import ReportWriter, validate_output_directory
from bcsdk.jobs.runner import read_input_groups
from bcsdk.loading import LoadOptions
from bcsdk.reporting.text import escape_control_characters
from bcsdk.types import Box


@click.command()
@options.bundle_argument()
@options.inputs_argument()
@options.roi_option
@options.column_option
@click.option(
    "-o",
    "--output",
    "output_directory",
    type=options.PATH,
    required=True,
    metavar="DIRECTORY",
    help="The directory for the explanations. Nothing in it is overwritten.",
)
@click.option(
    "--class",
    "target_class",
    metavar="NAME",
    help="Map the evidence for this class. Default: the evidence for malignancy.",
)
@click.option(
    "--max-side",
    type=options.POSITIVE_INT,
    default=DEFAULT_MAX_SIDE,
    show_default=True,
    metavar="PIXELS",
    help="Draw larger images at this size.",
)
@click.option(
    "--shap/--no-shap",
    default=None,
    help="Compute SHAP values of columns and members. Default: for tables and stacks.",
)
@click.option(
    "--background",
    "background_path",
    type=options.PATH,
    metavar="TABLE",
    help="The background rows for SHAP values. Default: missing values or synthetic rows.",
)
@options.runtime_options
@options.decision_options
def explain_command(
    bundle_path: str,
    inputs: tuple[str, ...],
    boxes: tuple[Box, ...],
    output_directory: str,
    threads: int | None,
    device: str,
    engine: str,
    **explain_options: Any,
) -> int:
    """Explain each prediction of a bundle.

    Each case gets a subdirectory of DIRECTORY, with a report in index.html and the numbers in
    explanation.json. An image gets a class activation map for each network, their consensus and any
    attention maps. A row and a stack get SHAP values, which need the explain extra for more than 11
    columns. An image with a risk record gets its transport plan.

    \b
    Examples:
      bcsdk explain wdbc cases.csv -o explanations/
      bcsdk explain model.bcsdk slide.png -o explanations/
      bcsdk explain mammo.bcsdk scan.dcm --roi 410,1220,380,380 -o explanations/

    Exit status: 0 if every case was explained, 1 if a case failed, 2 for a usage error or an
    unusable bundle.
    """
    validate_output_directory(output_directory, inputs)
    runtime = LoadOptions(threads=threads, device=device, engine=engine).to_runtime_options()
    explainer = load_explainer(bundle_path, runtime, ExplainOptions(**explain_options))
    groups = read_input_groups(inputs, explainer.model, boxes)
    writer = ReportWriter(output_directory)
    failed_count = 0
    for batches in groups:
        for explanation, images in explainer.explain_batches(batches):
            page_path = writer.write_case(explanation, images)
            result = explanation.result
            if result.error is not None:
                failed_count += 1
            if sys.stdout.isatty():
                prediction = result.error or f"{result.label}, {result.probability:.4f}"
                review = ", review" if result.review else ""
                line = escape_control_characters(f"{page_path}  {prediction}{review}").encode()
            else:
                line = msgspec.json.encode({**vars(result), "folder": explanation.directory})
            sys.stdout.buffer.write(line + b"\n")
            sys.stdout.buffer.flush()
    return report_failures(failed_count)
