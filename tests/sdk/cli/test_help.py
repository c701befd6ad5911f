"""Help texts and shell completion."""

import re
import shlex
import shutil
import subprocess

import click
import pytest

from bcsdk.cli import options
from bcsdk.cli.main import COMMANDS, cli
from support.cli import run_cli


def get_output(*argv):
    completed = run_cli(*argv, in_process=True)
    assert completed.returncode == 0, completed.stderr
    return completed.stdout


def parse_without_running(argv):
    context = cli.make_context("bcsdk", argv)
    while isinstance(context.command, click.Group):
        remaining_argv = [*context._protected_args, *context.args]
        name, command, argv = context.command.resolve_command(context, remaining_argv)
        context = command.make_context(name, argv, parent=context)


def test_root_help_lists_every_installed_command():
    names = re.findall(r"^  ([a-z]+)  +[A-Z]", get_output("-h"), re.MULTILINE)
    assert names == list(COMMANDS)
    assert sorted(names) == cli.list_commands(click.Context(cli))


@pytest.mark.parametrize("name", COMMANDS)
def test_help_examples_parse(name):
    text = re.sub(r" +\\\n +", " ", get_output(name, "--help"))
    # An example ends where a remark or shell syntax begins.
    examples = re.findall(rf"^    bcsdk ({name} .*?)(?:   .*| [<>|] .*)?$", text, re.MULTILINE)
    assert examples
    for example in examples:
        parse_without_running(shlex.split(example))


@pytest.mark.parametrize("name", COMMANDS)
def test_every_visible_parameter_has_help(name):
    command = cli.get_command(click.Context(cli), name)
    commands = [command, *getattr(command, "commands", {}).values()]
    parameters = [parameter for command in commands for parameter in command.params]
    assert parameters
    assert [p.name for p in parameters if not (p.help or getattr(p, "hidden", False))] == []


@pytest.mark.parametrize("text", ["nan", "inf", "0"])
def test_finite_float_range_rejects_invalid_number(text):
    with pytest.raises(click.BadParameter):
        options.FiniteFloatRange(0, min_open=True).convert(text, None, None)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("in", ["infer", "inspect"]),
        ("infer --eng", ["--engine"]),
        ("infer --engine op", ["openvino"]),
        ("infer col", ["color.bcsdk"]),
        ("export --spec col", ["color.bcsdk"]),
        ("explain --no", ["--no-shap"]),
        ("bench --pee", ["--peers"]),
    ],
)
def test_bash_completes_without_starting_programs(line, expected):
    press_tab = f"""COMP_WORDS=(bcsdk {line}); COMP_CWORD={len(line.split())}
        function_name=$(complete -p bcsdk | grep -o '_shtab[^ ]*')
        PATH=; $function_name; echo "${{COMPREPLY[@]}}" """
    script = get_output("completion", "bash") + press_tab
    assert sorted(subprocess.check_output(["bash"], input=script, text=True).split()) == expected


@pytest.mark.skipif(not shutil.which("zsh"), reason="needs zsh")
def test_zsh_completes_command_and_choice(directory):
    (directory / "_bcsdk").write_text(get_output("completion", "zsh"))
    session = r"""zmodload zsh/zpty; zpty shell zsh -f
        zpty -w shell 'fpath=($PWD $fpath); autoload -Uz compinit; compinit -uD'
        zpty -w shell 'bcsdk() { echo "<$*>" }'
        zpty -w shell $'bcsdk infe\t --engine op\t'
        zpty -r shell output '*<infe*>*'; echo $output"""
    output = subprocess.check_output(["zsh", "-fc", session], text=True, timeout=120)
    assert "<infer --engine openvino>" in output
