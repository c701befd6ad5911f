"""`bcsdk completion`. click's own scripts start Python on every key press; shtab's are static."""

import click


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh"]), help="The shell to generate it for.")
@click.pass_context
def completion_command(context: click.Context, shell: str) -> None:
    """Print a script that completes bcsdk's commands and options in your shell.

    \b
    Examples:
      mkdir -p ~/.local/share/bash-completion/completions
      bcsdk completion bash > ~/.local/share/bash-completion/completions/bcsdk
      bcsdk completion zsh > "${fpath[1]}/_bcsdk"
      eval "$(bcsdk completion bash)"    for this shell only

    The script does not start Python, so it is fast on a small device too. Generate it again after
    an upgrade.
    """
    import shtab.click

    root = context.find_root().command
    assert isinstance(root, click.Group)
    commands = [
        _copy_for_shtab(name, command)
        for name in root.list_commands(context)
        if (command := root.get_command(context, name))
    ]
    group = click.Group(root.name, commands, params=root.params)
    print(shtab.complete(shtab.click.click2argparse(group), shell))


def _copy_for_shtab(name: str, command: click.Command) -> click.Command:
    """Return a command with the parameters to complete, including those that shtab omits."""
    summary = command.get_short_help_str(100)
    if isinstance(command, click.Group):  # its hidden subcommand is the default one
        command = next((child for child in command.commands.values() if child.hidden), command)
    negations = [
        click.Option(parameter.secondary_opts, is_flag=True)
        for parameter in command.params
        if parameter.secondary_opts
    ]
    return click.Command(name, params=[*command.params, *negations], short_help=summary)
