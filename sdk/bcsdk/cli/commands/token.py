"""`bcsdk token`."""

import click

from bcsdk.cli import options
from bcsdk.errors import UsageError
from bcsdk.reporting.text import align_columns
from bcsdk.server import tokens


@click.command()
@click.argument("action", type=click.Choice(["add", "list", "revoke"]), help="The operation.")
@click.argument("node", required=False, help="The node's name, as the audit log records it.")
@click.option(
    "--tokens",
    "tokens_path",
    type=options.PATH,
    required=True,
    metavar="FILE",
    help="The server's token file.",
)
@click.option(
    "-o",
    "--output",
    "output_path",
    type=options.PATH,
    metavar="FILE",
    help="Write the token to this new file, readable only by you, instead of stdout.",
)
def token_command(action: str, node: str | None, tokens_path: str, output_path: str | None) -> None:
    """Issue, list and revoke the tokens with which nodes call `bcsdk serve`.

    \b
    Examples:
      bcsdk token add clinic-1 --tokens tokens.jsonl -o clinic-1.token
      bcsdk token list --tokens tokens.jsonl
      bcsdk token revoke clinic-1 --tokens tokens.jsonl

    A token is shown once: the token file stores only its hash. A running server applies a change
    immediately.
    """
    if (node is None) != (action == "list"):
        raise UsageError("add and revoke require NODE, and list takes none")
    if output_path and action != "add":
        raise UsageError(f"-o is only for add; got {action}")
    if node is None:
        records = tokens.read_active_tokens(tokens_path).values()
        rows = [(record.node, str(record.time)) for record in records]
        print(align_columns([("node", "issued"), *rows]))
    elif action == "revoke":
        tokens.revoke_token(tokens_path, node)
    elif output_path:
        tokens.issue_token_to_file(tokens_path, node, output_path)
    else:
        print(tokens.issue_token(tokens_path, node))
