"""The `bcsdk train` command.

The training modules are imported on use, so that `--help` works without the `train` extra.
"""

import logging
import os
from typing import TYPE_CHECKING, Any

import click

from bcsdk.cli import options
from bcsdk.errors import UsageError, log_warning, require_extra
from bcsdk.system.files import atomic_write
from bcsdk_export.cli.paths import validate_paths
from bcsdk_export.recipes import PRESET_NAMES, RECIPE_NAMES, load_recipe
from bcsdk_kernels import available_threads

if TYPE_CHECKING:
    from bcsdk_export.training.job import Job
    from bcsdk_export.training.recipe import Recipe

logger = logging.getLogger(__name__)


@click.command()
@click.argument(
    "recipe_name",
    metavar="RECIPE",
    type=click.Choice(RECIPE_NAMES),
    # \b disables wrapping, which would split a name at its hyphen.
    help="\b\nOne of:\n" + ",\n".join(RECIPE_NAMES) + ".",
)
@click.argument(
    "data_path",
    metavar="[DATA]",
    type=options.PATH,
    required=False,
    help="A table, a directory with a subdirectory per class, a data set in its published "
    "layout, or a manifest with the columns path, label and patient.",
)
@click.option(
    "-o",
    "--output",
    "output_path",
    type=options.PATH,
    metavar="BUNDLE",
    help="The bundle to write. Required, except with --ablate.",
)
@click.option(
    "--report",
    "report_path",
    type=options.PATH,
    metavar="FILE.html",
    help="The cross-validation report. Default: NAME.training.html for NAME.bcsdk.",
)
@click.option(
    "--preset",
    type=click.Choice(PRESET_NAMES),
    default=PRESET_NAMES[0],
    show_default=True,
    help="The base config: a short schedule, or the paper's.",
)
@click.option(
    "--config",
    "config_path",
    type=options.PATH,
    metavar="FILE.toml",
    help="Overrides of the preset's keys.",
)
@options.seed_option
@click.option(
    "--model-version",
    default="1",
    show_default=True,
    metavar="TEXT",
    help="The version that identifies this bundle on a server and in results.",
)
@click.option(
    "--risk",
    "risk_path",
    type=options.PATH,
    metavar="TABLE",
    help="The BCSC table or directory, for histology-risk.",
)
@click.option(
    "--untrained",
    is_flag=True,
    help="Use random weights instead of DATA, to size a device with `bcsdk bench`.",
)
@click.option(
    "--ablate",
    is_flag=True,
    help="Instead of writing a bundle, cross-validate the recipe's published variants on the same "
    "folds. Write the results to -o FILE.json (default: RECIPE.ablation.json) and an HTML report.",
)
@click.option(
    "--variants",
    "variant_patterns",
    metavar="NAME,...",
    help="With --ablate, run only these variants; * is a wildcard.",
)
@options.threads_option
def train_command(
    *,
    recipe_name: str,
    data_path: str | None,
    output_path: str | None,
    report_path: str | None,
    preset: str,
    config_path: str | None,
    seed: int,
    model_version: str,
    risk_path: str | None,
    untrained: bool,
    ablate: bool,
    variant_patterns: str | None,
    threads: int | None,
) -> int:
    """Train a recipe and write its bundle.

    \b
    Examples:
      bcsdk train wdbc data.csv -o wdbc.bcsdk
      bcsdk train histology BreaKHis_v1/ -o histology.bcsdk --preset paper
      bcsdk train mammo-stack --untrained --preset paper -o sizing.bcsdk
      bcsdk train wdbc data.csv --ablate --variants 'no-smoteenn,train-*'

    To resume an interrupted run, repeat the same command.
    """
    if untrained and (data_path or risk_path or ablate or report_path):
        raise UsageError("--untrained takes no DATA, --risk, --ablate or --report")
    if not untrained and not data_path:
        raise UsageError("training needs DATA; for random weights, pass --untrained")
    if variant_patterns is not None and not ablate:
        raise UsageError("--variants requires --ablate")
    if not output_path and not ablate:
        raise UsageError("training needs -o BUNDLE, the file to write")
    output_path, report_path = _resolve_outputs(output_path or recipe_name, report_path, ablate)
    for path in (output_path,) if untrained else (output_path, report_path):
        validate_paths(filter(None, (data_path, risk_path, config_path)), path)

    from bcsdk_export.common.config import load_config
    from bcsdk_export.common.threads import limit_threads

    with require_extra("train", "training"), limit_threads(threads or available_threads()):
        from bcsdk_export.training.job import Job

        recipe = load_recipe(recipe_name)
        if not untrained and recipe.requires_risk_table != bool(risk_path):
            verb = "requires" if recipe.requires_risk_table else "does not take"
            raise UsageError(f"the recipe {recipe_name} {verb} --risk TABLE")
        if preset not in recipe.presets:
            raise UsageError(
                f"the recipe {recipe_name} has no preset {preset}; omit --preset, and lengthen its "
                "schedule with --config"
            )
        config = load_config(recipe.presets[preset], config_path)
        job = Job(recipe_name, data_path or "", output_path, config, preset, seed, risk_path)
        if untrained:
            return _run_untrained(recipe, job)
        if ablate:
            return _run_ablation(recipe, job, variant_patterns, report_path)
        return _run_training(recipe, job, model_version, report_path)


def _resolve_outputs(output_path: str, report_path: str | None, ablate: bool) -> tuple[str, str]:
    """Return the paths of the bundle or the ablation's JSON, and of the HTML report."""
    stem = f"{output_path.removesuffix('.bcsdk')}.{'ablation' if ablate else 'training'}"
    if ablate:  # the JSON never overwrites a bundle
        stem = output_path.removesuffix(".json") if output_path.endswith(".json") else stem
        output_path = f"{stem}.json"
    report_path = report_path or f"{stem}.html"
    is_output = os.path.realpath(report_path) == os.path.realpath(output_path)
    if is_output or report_path.endswith(".bcsdk"):
        raise UsageError(
            f"--report must be a separate HTML file, such as report.html; got {report_path}"
        )
    return output_path, report_path


def _run_untrained(recipe: Recipe[Any], job: Job[Any]) -> int:
    from bcsdk_export.bundling.writer import export_bundle
    from bcsdk_export.training.untrained import build_untrained_model

    with export_bundle(build_untrained_model(recipe, job), job.output_path):
        print(f"Wrote {job.output_path}, untrained. Time it with: bcsdk bench {job.output_path}")
    return 0


def _run_training(recipe: Recipe[Any], job: Job[Any], version: str, report_path: str) -> int:
    from bcsdk_export.evaluation.html_report import render_html_report
    from bcsdk_export.evaluation.text_report import render_text_report
    from bcsdk_export.evaluation.training_summary import summarize_training
    from bcsdk_export.training.recipe import train_bundle

    # The bundle is written first, so that an error in the report cannot lose the training.
    report = summarize_training(*train_bundle(recipe, job, version), job.output_path)
    print(render_text_report(report))
    try:
        with atomic_write(report_path) as file:
            file.write(render_html_report(report))
    except OSError as error:
        message = "%s is complete, but %s could not be written: %s"
        log_warning(message, job.output_path, report_path, error.strerror)
        return 1
    logger.info("Wrote %s", report_path)
    return 0


def _run_ablation(
    recipe: Recipe[Any], job: Job[Any], patterns: str | None, report_path: str
) -> int:
    from bcsdk_export.ablation.report import create_ablation_report
    from bcsdk_export.ablation.runner import run_ablation, select_variants

    variants = select_variants(recipe.list_variants(job.config), job.config, patterns)
    report = create_ablation_report(run_ablation(job, recipe.train, variants), job.metadata)
    print(report.to_text())
    for path, content in ((job.output_path, report.to_json()), (report_path, report.to_html())):
        with atomic_write(path) as file:
            file.write(content)
    job.remove_checkpoints()
    logger.info("Wrote %s and %s", job.output_path, report_path)
    return 1 if report.failures else 0
