"""Commands, flags, choice values and exit statuses."""

import re

import pytest

SNAPSHOT = "flags.json"


def test_help_lists_released_flags_and_choices(run_command, snapshot_key, expected):
    help_text = run_command(f"{snapshot_key} --help").out
    assert set(expected) - set(re.findall(r"[\w-]+", help_text)) == set()


@pytest.mark.parametrize(
    ("command_line", "status"),
    [
        ("--version", 0),
        ("infer -h", 0),
        ("infer wdbc rows.csv", 0),
        ("infer --threads=1 wdbc rows.csv --format csv rows.csv", 0),
        ("inspect wdbc --check", 0),
        ("infer fast.bcsdk missing.png", 1),
        ("infer missing.bcsdk rows.csv", 2),
        ("infer wdbc rows.csv --threads 0", 2),
        ("infer wdbc", 2),
        ("unknown-command", 2),
    ],
)
def test_exit_status_is_unchanged(run_command, command_line, status):
    output = run_command(command_line, status)
    assert output.err if status else output.out
