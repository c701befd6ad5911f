"""The root command group, and the mapping from exceptions to messages and exit statuses."""

import contextlib
import errno
import importlib
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple, override

import click

from bcsdk._version import __version__
from bcsdk.errors import Error

_ERROR_EXIT_STATUS = 2
_SIGNAL_EXIT_OFFSET = 128
_LOGGER_NAMES = "bcsdk", "bcsdk_export", "bcsdk_bench"


class CommandEntry(NamedTuple):
    """What is known about a command before its module is imported."""

    summary: str
    is_inference_only: bool = False  # `__main__` then limits OpenBLAS and OpenVINO's import
    is_plugin: bool = False  # named by an entry point in the group bcsdk.commands
    logs_progress: bool = True  # False avoids importing `logging`; warnings still reach stderr


_SECTIONS = {
    "Inference": {
        "infer": CommandEntry(
            "Predict on images, tables or a stream of cases.",
            is_inference_only=True,
            logs_progress=False,
        ),
        "explain": CommandEntry("Explain each prediction.", is_inference_only=True),
        "models": CommandEntry("List the bundles that ship in the package."),
        "inspect": CommandEntry("Show a bundle's model card, or run its self-test."),
    },
    "Building models": {
        "train": CommandEntry("Train a recipe and write a bundle.", is_plugin=True),
        "export": CommandEntry(
            "Convert a model to a bundle, or a bundle to another format.", is_plugin=True
        ),
        "optimize": CommandEntry("Add faster profiles to a bundle.", is_plugin=True),
        "evaluate": CommandEntry(
            "Measure or recalibrate a bundle on labeled data.",
            is_inference_only=True,
            is_plugin=True,
        ),
    },
    "Performance": {
        "bench": CommandEntry("Measure latency, throughput and memory.", is_plugin=True),
        "tune": CommandEntry("Find and cache the fastest settings for this device."),
    },
    "Services": {
        "serve": CommandEntry("Serve bundles over HTTP.", is_inference_only=True),
        "token": CommandEntry("Issue, list and revoke the server's tokens."),
        "listen": CommandEntry("Receive DICOM images and predict on each.", is_inference_only=True),
        "results": CommandEntry("Print the DICOM listener's results."),
    },
    "Deployment": {
        "compile": CommandEntry("Write a bundle as a C library that needs no Python."),
        "sign": CommandEntry("Sign a bundle, or create a signing key."),
        "thin": CommandEntry("Copy a bundle without its large networks."),
        "queue": CommandEntry("List the cases that wait for the server."),
        "update": CommandEntry("Replace a bundle with the signed one that a server runs."),
    },
    "Shell": {"completion": CommandEntry("Print a shell completion script.")},
}
COMMANDS = {name: entry for section in _SECTIONS.values() for name, entry in section.items()}
_BUILT_IN_TARGETS = {
    name: f"bcsdk.cli.commands.{name}:{name}_command"
    for name, entry in COMMANDS.items()
    if not entry.is_plugin
}


class _LazyGroup(click.Group):
    """Imports only the command that is invoked. `self.commands` holds placeholders."""

    @override
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_BUILT_IN_TARGETS | _find_plugins())

    @override
    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        try:
            importlib.import_module("bcsdk_kernels")
        except ValueError as error:  # BCSDK_ISA names an instruction set that this CPU lacks
            raise Error(error) from None
        is_built_in = cmd_name in _BUILT_IN_TARGETS
        target = (_BUILT_IN_TARGETS if is_built_in else _find_plugins()).get(cmd_name, "")
        module_name, _, attribute = target.partition(":")
        return getattr(importlib.import_module(module_name), attribute) if target else None

    @override
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        names = self.list_commands(ctx)
        third_party = {name: CommandEntry("") for name in names if name not in COMMANDS}
        width = max(map(len, names))
        for title, entries in (_SECTIONS | {"Other commands": third_party}).items():
            if rows := [(name.ljust(width), entry.summary) for name, entry in entries.items()]:
                with formatter.section(title):
                    formatter.write_dl(rows)


@click.group(
    "bcsdk",
    cls=_LazyGroup,
    commands=[click.Command(name) for name in COMMANDS],  # for click's "Did you mean" suggestions
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="Example: bcsdk infer wdbc cases.csv",
)
@click.version_option(__version__, message="bcsdk %(version)s")
@click.pass_context
def cli(context: click.Context) -> None:
    """Compiled inference for breast-cancer models. Research software, not a medical device."""
    entry = COMMANDS.get(context.invoked_subcommand or "")
    if entry is None or entry.logs_progress:
        context.with_resource(_log_to_stderr())


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line `argv` (default: `sys.argv[1:]`) and return its exit status."""
    # Unwind on SIGTERM too, so that temporary files are removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(_SIGNAL_EXIT_OFFSET + number))
    try:
        exit_status = _invoke_command(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
        return exit_status
    except KeyboardInterrupt:
        return _SIGNAL_EXIT_OFFSET + signal.SIGINT
    except BrokenPipeError:
        _discard_unwritable_output()
        return _SIGNAL_EXIT_OFFSET + signal.SIGPIPE
    except Error as error:
        message = str(error)
    except MemoryError:
        message = "out of memory"
    except OSError as error:
        _discard_unwritable_output()
        message = _format_os_error(error)
    print(f"bcsdk: {message}", file=sys.stderr)
    return _ERROR_EXIT_STATUS


def _format_os_error(error: OSError) -> str:
    if error.filename:
        return f"{error.filename}: {error.strerror}"
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):  # every output names its errors
        import tempfile

        return (
            f"cannot write a temporary file in {tempfile.gettempdir()} (TMPDIR), or a library's "
            f"cache: {error.strerror}"
        )
    return str(error)


def _invoke_command(argv: list[str]) -> int:
    """Replaces click's own `main`, which exits with status 1 on Ctrl-C and on a closed pipe."""
    try:
        with cli.make_context("bcsdk", argv) as context:
            return int(cli.invoke(context) or 0)
    except click.exceptions.Exit as request:  # --help or --version
        return request.exit_code
    except click.ClickException as error:
        error.show()
        return _ERROR_EXIT_STATUS


def _find_plugins() -> dict[str, str]:
    """Return other packages' commands as MODULE:ATTRIBUTE. Slower than loading a small model."""
    from importlib.metadata import entry_points

    return {point.name: point.value for point in entry_points(group="bcsdk.commands")}


@contextlib.contextmanager
def _log_to_stderr() -> Iterator[None]:
    """Write this project's INFO messages to stderr, and leave other libraries' loggers alone."""
    import logging

    handler = logging.StreamHandler()
    with contextlib.ExitStack() as stack:
        for logger in map(logging.getLogger, _LOGGER_NAMES):
            stack.callback(logger.setLevel, logger.level)
            stack.callback(logger.removeHandler, handler)
            stack.callback(setattr, logger, "propagate", logger.propagate)
            logger.setLevel(logging.INFO)
            logger.addHandler(handler)
            # A root handler that a library installs later would print every message twice.
            logger.propagate = logging.root.hasHandlers()
        yield


def _discard_unwritable_output() -> None:
    """Python flushes stdout at exit, and would report the same error again."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
