"""`bcsdk queue`."""

import contextlib
import os

import click
import msgspec

from bcsdk.cli import options
from bcsdk.errors import UsageError
from bcsdk.jobs.runner import QUEUE_SUFFIX


@click.command()
@click.argument("path", type=options.PATH, metavar="FILE", help="A queue, or its output file.")
def queue_command(path: str) -> int:
    """List the cases that wait for the server, as one JSON object per line.

    \b
    Example:
      bcsdk queue results.csv
    """
    from bcsdk.fog.queue import RequestQueue

    if not os.path.isfile(path):
        raise UsageError(f"{path} is not a file; pass the output of `bcsdk infer`, or its queue")
    queue_path = path if path.endswith(QUEUE_SUFFIX) else os.path.realpath(path) + QUEUE_SUFFIX
    with contextlib.closing(RequestQueue(queue_path, read_only=True)) as queue:
        for _, request in queue.iter_requests():
            case = {
                "id": request.case_id,
                "source": request.context.source,
                "location": request.error_prefix.removesuffix(": "),
                "digest": request.parameters.digest,
                "rule": request.parameters.rule,
                "operating_point": request.parameters.operating_point,
            }
            print(msgspec.json.encode(case).decode())
    return 0
