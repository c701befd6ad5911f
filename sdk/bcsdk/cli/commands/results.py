"""`bcsdk results`."""

import csv
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import click
import msgspec

from bcsdk.cli.commands.listen import spool_option
from bcsdk.errors import InputError, UsageError
from bcsdk.reporting.text import align_columns
from bcsdk.reporting.writers import MODEL_COLUMNS, RESULT_WRITERS, get_model_cells
from bcsdk.system.spreadsheets import escape_formula

_TABLE_COLUMNS = "answered", "status", "label", "probability", "review", "id", "note"
_CSV_COLUMNS = (
    *("id", "status", "label", "probability", "review", "reasons"),
    *(*MODEL_COLUMNS, "profile", "judged", "answered", "error"),
    *("source", "error_code", "reason_codes", "warning_codes"),
)


@click.command()
@click.argument("uids", nargs=-1, metavar="[UID]...", help="SOP Instance UIDs. Default: all.")
@spool_option
@click.option(
    "--format",
    "output_format",
    type=click.Choice(RESULT_WRITERS),
    help="The output format. Default: table on a terminal, otherwise jsonl.",
)
def results_command(uids: tuple[str, ...], spool_directory: Path, output_format: str | None) -> int:
    """Print the results of `bcsdk listen`, oldest first. The listener may be running.

    \b
    Examples:
      bcsdk results --spool spool
      bcsdk results --spool spool --format csv > results.csv
      bcsdk results --spool spool 1.2.840.113619.2.66.1

    Exit status: 0 if every image has a prediction or was skipped, 1 if one failed or has no result,
    2 for a usage error.
    """
    from bcsdk.listener import spool

    if not (spool_directory / spool.RESULTS).is_dir():
        raise UsageError(
            f"{spool_directory} is not a spool; use the same --spool as for `bcsdk listen`"
        )
    if invalid_uids := [uid for uid in uids if not spool.is_uid(uid)]:
        raise UsageError(f"{invalid_uids[0]!r} is not a UID; pass a directory with --spool")
    waiting_files = spool.list_files(spool_directory / spool.WAITING)
    has_failures = False

    def read_results() -> Iterator[dict[str, Any]]:
        nonlocal has_failures
        for uid in uids or list(spool.list_files(spool_directory / spool.RESULTS)):
            try:
                if (result := spool.read_result(spool_directory, uid)) is None:
                    raise InputError("image is waiting" if uid in waiting_files else "no result")
            except InputError as error:
                print(f"bcsdk: {uid}: {error}", file=sys.stderr)
                has_failures = True
            else:
                has_failures |= result["status"] == "error"
                yield result

    _print_results(read_results(), output_format or ("table" if sys.stdout.isatty() else "jsonl"))
    if waiting_files and not uids:
        print(f"bcsdk: images still waiting: {len(waiting_files)}", file=sys.stderr)
    return int(has_failures)


def _print_results(results: Iterable[dict[str, Any]], output_format: str) -> None:
    if output_format == "jsonl":
        sys.stdout.writelines(msgspec.json.encode(result).decode() + "\n" for result in results)
        return
    rows = map(_format_cells, results)
    if output_format == "table":
        cells = ([row[name] for name in _TABLE_COLUMNS] for row in rows)
        print(align_columns([_TABLE_COLUMNS, *cells]))
    else:
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow(_CSV_COLUMNS)
        writer.writerows([escape_formula(row[name]) for name in _CSV_COLUMNS] for row in rows)


def _format_cells(result: dict[str, Any]) -> dict[str, str]:
    """Classes and members get no column, since an update may change them between results."""
    probability, reasons = result["probability"], "; ".join(result["reasons"])
    return {name: str(value or "") for name, value in result.items()} | {
        "probability": "" if probability is None else f"{probability:.6f}",
        "review": str(result["review"]).lower(),
        "reasons": reasons,
        **{name: "; ".join(result[name]) for name in ("reason_codes", "warning_codes")},
        **dict(zip(MODEL_COLUMNS, get_model_cells(result["model"]), strict=True)),
        "note": result["error"] or reasons,
    }
