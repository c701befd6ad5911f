"""`bcsdk inspect`."""

import re
from collections.abc import Iterator
from typing import Any

import click
import msgspec

from bcsdk.bundle import Bundle, Column, Manifest
from bcsdk.cli import options
from bcsdk.jobs.bundles import Signer, list_signers, run_device_check
from bcsdk.loading import LoadOptions
from bcsdk.reporting.text import align_columns, escape_control_characters, format_metrics_table
from bcsdk.runtime.executor import is_balanced_faster
from bcsdk.runtime.sessions import find_unsupported_graphs

# Ends the fast profile's note in a bundle of format 1, and does not affect which profile runs.
_DEFAULT_PROFILE_SENTENCE = re.compile(r" It is (the default\.|not the default, [^.]*\.)$")


@click.command()
@options.bundle_argument()
@click.option("--json", "as_json", is_flag=True, help="Print the manifest and its digest as JSON.")
@click.option("--check", is_flag=True, help="Run the bundle's self-test on this device.")
@options.runtime_options
def inspect_command(bundle_path: str, as_json: bool, check: bool, **load_options: Any) -> None:
    """Show a bundle's model card and input specification, or test it on this device.

    \b
    Examples:
      bcsdk inspect wdbc
      bcsdk inspect model.bcsdk --check --engine openvino
    """
    outcome = None
    runtime_options = LoadOptions(**load_options).to_runtime_options()
    with Bundle(bundle_path, allow_thin=not check) as bundle:
        bundle.verify_files()
        signers = list_signers(bundle)
        if check:
            outcome = run_device_check(bundle, runtime_options)
        unsupported_graphs = find_unsupported_graphs(bundle, runtime_options)
    if as_json:
        report = {
            "digest": bundle.digest,
            "signers": signers,
            "omitted_files": sorted(bundle.omitted_files),
            **msgspec.to_builtins(bundle.manifest),
            "check": outcome,
            "unsupported_graphs": unsupported_graphs,
        }
        print(msgspec.json.format(msgspec.json.encode(report)).decode())
        return
    print(_format_overview(bundle, signers), *_format_sections(bundle), sep="\n\n")
    if unsupported_graphs:
        print("\nOn ONNX Runtime, because the native engine does not support them")
        print(align_columns([*unsupported_graphs.items()], "  "))
    if outcome:
        print(
            f"\nSelf-test passed: {outcome.case_count} cases on {outcome.engine} "
            f"({outcome.device}, {outcome.isa}), largest difference {outcome.max_difference:.1g}"
        )


def _format_signer(signer: Signer) -> str:
    if not signer.valid:
        return f"NOT VALID: the bundle is not the one that {signer.key} signed"
    if signer.trusted:
        return f"{signer.name or 'a trusted key'}, {signer.key}"
    return f"{signer.key} (not a trusted key here)"


def _format_overview(bundle: Bundle, signers: list[Signer]) -> str:
    manifest, card, omitted = bundle.manifest, bundle.manifest.card, bundle.omitted_files
    size_bytes = sum(file.size for name, file in manifest.files.items() if name not in omitted)
    thin_note = f"; thin, without {', '.join(sorted(omitted))}" if omitted else ""
    rows = [
        ("Model", f"{manifest.name}, version {manifest.version}"),
        ("Digest", bundle.digest),
        ("Size", f"{size_bytes / 1e6:.1f} MB unpacked{thin_note}"),
        *(("Signed by", text) for text in [*map(_format_signer, signers)] or ["nobody"]),
        ("Classes", ", ".join(manifest.classes)),
        ("Malignant", "not known" if card.classes_assumed else ", ".join(manifest.malignant)),
        ("Intended use", card.intended_use),
        ("Training data", card.training_data),
        *(("Note", _DEFAULT_PROFILE_SENTENCE.sub("", note)) for note in card.notes),
    ]
    if manifest.balanced or manifest.fast:
        rows.insert(3, ("Profiles", "; ".join(_format_profiles(manifest))))
    if card.keeps_training_points:
        members = ", ".join(map(repr, card.keeps_training_points))
        rows.append(("Privacy", f"these members store features of training cases: {members}"))
    return align_columns(rows)


def _format_profiles(manifest: Manifest) -> Iterator[str]:
    is_balanced_default = is_balanced_faster(manifest)
    yield "exact" if is_balanced_default else "exact (the default)"
    if balanced := manifest.balanced:
        status = "(the default)" if is_balanced_default else "on request"
        source = f"{balanced.image_count} images" if balanced.image_count else "synthetic images"
        yield f"balanced {status}, with margins from {source}"
    if fast := manifest.fast:
        yield f"fast on request, for {fast.rule}, {fast.operating_point}"


def _format_sections(bundle: Bundle) -> Iterator[str]:
    manifest = bundle.manifest
    if image := manifest.inputs.image:
        yield "Input image\n  " + escape_control_characters(image.format_summary())
    if table := manifest.inputs.table:
        requirement = "any may be missing" if table.allow_missing else "all are required"
        rows = [(column.name, _format_constraints(column)) for column in table.columns]
        yield f"Input columns ({requirement})\n" + align_columns(rows, "  ")
    stages = [
        (", ".join(stage.outputs), "<-", stage.kind, ", ".join(stage.inputs))
        for stage in manifest.stages
    ]
    yield "Stages\n" + align_columns(stages, "  ")
    points = [
        (rule, name, f"{point.threshold:.3f}", "{:.3f} to {:.3f}".format(*point.review))
        for rule, decision in manifest.decisions.items()
        for name, point in decision.operating_points.items()
    ]
    headers = ("rule", "operating point", "threshold", "review band")
    yield "Decisions (the first is the default)\n" + align_columns([headers, *points], "  ")
    if manifest.card.metrics:
        yield "Measured, with 95% intervals\n" + format_metrics_table(manifest.card.metrics)


def _format_constraints(column: Column) -> str:
    parts = []
    if column.training_range:
        parts.append("review outside {:g} to {:g}".format(*column.training_range))
    if column.codes:
        parts.append(column.format_allowed_values())
    if column.label_aliases:
        parts.append(f"or the column {column.label_aliases[0]}, as category labels")
    if measurement := column.measurement:
        parts.append(f"or the column {measurement.name}, {measurement.format_range()}")
    return "; ".join(parts)
