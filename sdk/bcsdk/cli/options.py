"""Arguments, options and parameter types that several commands share.

The options that configure a model are named after the fields of `LoadOptions`, so a command
collects them with `**load_options`.
"""

import math
from collections.abc import Callable
from typing import Any, Protocol, override

import click

from bcsdk.engines.base import DEVICES, ENGINES
from bcsdk.loading import PLACEMENTS
from bcsdk.runtime.executor import PROFILES
from bcsdk.types import Box

POSITIVE_INT = click.IntRange(min=1)
# It checks nothing, as the code that opens a path reports errors. It marks shell completion.
PATH = click.Path(readable=False)

_MAX_COORDINATE_DIGITS = 9


class ParameterDecorator(Protocol):
    """Adds click parameters to a command's callback."""

    def __call__[F: Callable[..., Any]](self, callback: F, /) -> F: ...


class FiniteFloatRange(click.FloatRange):
    """A float range that also rejects infinity and NaN, which passes click's comparisons."""

    @override
    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        number: float = super().convert(value, param, ctx)
        if not math.isfinite(number):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return number


def _parse_box(text: str) -> Box:
    fields = [field.strip() for field in text.split(",")]
    if len(fields) != 4 or not all(
        field.isdecimal() and len(field) <= _MAX_COORDINATE_DIGITS for field in fields
    ):
        raise click.BadParameter(f"must be four integers, x,y,width,height; got {text!r}")
    x, y, width, height = map(int, fields)
    return x, y, width, height


def _parse_column_header(text: str) -> tuple[str, str]:
    name, _, header = text.partition("=")
    if not (name.strip() and header.strip()):
        raise click.BadParameter(f"must be NAME=HEADER, such as id=Accession; got {text!r}")
    return name.strip(), header.strip()


def _combine_decorators(*decorators: ParameterDecorator) -> ParameterDecorator:
    def apply_decorators[F: Callable[..., Any]](callback: F) -> F:
        for decorator in reversed(decorators):
            callback = decorator(callback)
        return callback

    return apply_decorators


def bundle_argument(name: str = "bundle_path", **attributes: Any) -> ParameterDecorator:
    """Add the argument BUNDLE. `attributes` override the keywords of `click.argument`."""
    attributes.setdefault("metavar", "BUNDLE")
    attributes.setdefault("help", "A bundle file, or a name from `bcsdk models`.")
    return click.argument(name, type=PATH, **attributes)


def inputs_argument(
    help: str = "An image, table, manifest, .jsonl file or directory. With -, each line of stdin "
    "is a case: a path or a JSON object.",
    required: bool = True,
) -> ParameterDecorator:
    """Add the variadic argument INPUT, passed as `inputs`."""
    metavar = "INPUT..." if required else "[INPUT]..."
    return click.argument(
        "inputs", nargs=-1, required=required, type=PATH, metavar=metavar, help=help
    )


def address_options(default_port: int, requirements: str) -> ParameterDecorator:
    """Add a service's address and certificate. A non-loopback host needs `requirements`."""
    return _combine_decorators(
        click.option(
            "--host",
            default="127.0.0.1",
            show_default=True,
            metavar="ADDRESS",
            help=f"The address to listen on. Any but loopback requires {requirements}.",
        ),
        click.option(
            "--port",
            default=default_port,
            show_default=True,
            metavar="N",
            help="The port to listen on; 0 selects a free one.",
        ),
        click.option(
            "--tls-cert",
            "certificate_path",
            type=PATH,
            metavar="FILE",
            help="The certificate chain, in PEM.",
        ),
        click.option(
            "--tls-key",
            "key_path",
            type=PATH,
            metavar="FILE",
            help="The certificate's private key, if it is in a separate file.",
        ),
    )


roi_option: ParameterDecorator = click.option(
    "--roi",
    "boxes",
    type=_parse_box,
    multiple=True,
    metavar="X,Y,WIDTH,HEIGHT",
    help="Crop this box, in pixels from the top left, from each image that has no box of its own. "
    "Repeat it for more boxes.",
)
column_option: ParameterDecorator = click.option(
    "--column",
    "column_headers",
    type=_parse_column_header,
    multiple=True,
    metavar="NAME=HEADER",
    help="Read NAME, which is one of the bundle's columns, id or image, from the column HEADER. "
    "Repeat it for more columns.",
)
slide_options = _combine_decorators(
    click.option(
        "--mpp",
        type=float,
        metavar="X",
        help="The micrometers per pixel of each slide's full resolution. Default: what the slide "
        "records.",
    ),
    click.option(
        "--stride",
        type=POSITIVE_INT,
        metavar="PIXELS",
        help="The distance between a slide's tiles, at the bundle's resolution. Default: the tile "
        "size.",
    ),
)
json_option: ParameterDecorator = click.option(
    "--json", "as_json", is_flag=True, help="Print JSON instead of text."
)
seed_option: ParameterDecorator = click.option(
    "--seed",
    type=click.IntRange(0, 2**31 - 1),
    default=0,
    show_default=True,
    metavar="N",
    help="The random seed.",
)
ray_option: ParameterDecorator = click.option(
    "--ray",
    "ray_address",
    metavar="ADDRESS",
    help="Run on the Ray cluster whose head is at HOST:PORT, or auto.",
)
# For `bcsdk bench`, which times the real commands and discards their predictions.
allow_untrained_option: ParameterDecorator = click.option(
    "--allow-untrained", is_flag=True, hidden=True
)
threads_option: ParameterDecorator = click.option(
    "--threads",
    type=POSITIVE_INT,
    metavar="N",
    help="The thread count. Default: the smaller of the CPU affinity and the container's quota.",
)
runtime_options = _combine_decorators(
    threads_option,
    click.option(
        "--device",
        type=click.Choice(DEVICES),
        default="cpu",
        show_default=True,
        help="The device that runs the networks.",
    ),
    click.option(
        "--engine",
        type=click.Choice(ENGINES),
        default="auto",
        show_default=True,
        help="The inference engine. auto is native on a CPU, unless `bcsdk tune` chose another. "
        "ONNX Runtime runs the graphs that native does not support.",
    ),
)
decision_options = _combine_decorators(
    click.option(
        "--rule", metavar="NAME", help="One of the bundle's fusion rules. Default: the first."
    ),
    click.option(
        "--operating-point",
        metavar="NAME",
        help="The decision threshold: screening (high sensitivity), confirming (high specificity) "
        "or standard. Default: the bundle's first.",
    ),
)
model_options = _combine_decorators(
    runtime_options,
    click.option(
        "--profile",
        type=click.Choice(PROFILES),
        help="balanced gives exact's label and review flag sooner; fast can change a label or miss "
        "a review. Default: balanced where the bundle has it and it is faster, or else exact; fast "
        "for --placement auto.",
    ),
    decision_options,
    click.option(
        "--max-memory-mb",
        type=POSITIVE_INT,
        metavar="MB",
        help="Keep peak memory under this limit, or fail if the model cannot fit.",
    ),
)
connection_options = _combine_decorators(
    click.option(
        "--token-file",
        type=PATH,
        metavar="FILE",
        help="The file with this node's token. Default: the variable BCSDK_TOKEN.",
    ),
    click.option(
        "--ca-file",
        type=PATH,
        metavar="FILE",
        help="Trust only the certificate authorities in this PEM file. Default: the system's.",
    ),
    click.option(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help="How long to wait for data from the server. Default: 30.",
    ),
)
cloud_options = _combine_decorators(
    click.option(
        "--cloud",
        metavar="URL",
        help="Send cases to this `bcsdk serve`, which must serve the same bundle.",
    ),
    click.option(
        "--placement",
        type=click.Choice(PLACEMENTS),
        help="What to send. split (the default) sends preprocessed pixels; cloud sends the whole "
        "image without its metadata; auto predicts confident cases locally with the fast profile, "
        "and sends the rest as split does.",
    ),
    connection_options,
    click.option(
        "--retries",
        type=int,
        metavar="N",
        help="Retries before the server counts as unavailable. Default: 2.",
    ),
)
