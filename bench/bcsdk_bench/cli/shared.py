"""The parameters and the output that the `bcsdk bench` commands share."""

import contextlib
from collections.abc import Callable

import click
import msgspec

from bcsdk.cli import options

_MIN_VALUE = 0.000001
_MAX_VALUE = 10_000_000

optional_inputs_argument = options.inputs_argument(
    help="An image, table, manifest or directory. Default: the bundle's self-test cases.",
    required=False,
)


def parse_positive_float(text: str) -> float:
    """Convert an option's value. Unlike `click.FloatRange`, this adds no bounds to the help."""
    with contextlib.suppress(ValueError):
        if _MIN_VALUE <= float(text) <= _MAX_VALUE:
            return float(text)
    raise click.BadParameter(
        f"must be a number from {_MIN_VALUE:f} to {_MAX_VALUE:,}; got {text!r}"
    )


def create_duration_option(default: float, help: str) -> options.ParameterDecorator:
    """Add --duration, passed as `duration_seconds`."""
    return click.option(
        "--duration",
        "duration_seconds",
        type=parse_positive_float,
        default=default,
        show_default=True,
        metavar="SECONDS",
        help=help,
    )


def print_report[T](report: T, as_json: bool, render_text: Callable[[T], str]) -> None:
    """Print `report` to stdout, as indented JSON or as text."""
    print(
        msgspec.json.format(msgspec.json.encode(report)).decode()
        if as_json
        else render_text(report)
    )
