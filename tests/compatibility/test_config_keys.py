"""The keys of each recipe's config and of the export spec.

The loader reports the first key that it rejects. Each test appends an unknown table to a file that
holds every released key, so the error names that table only if all those keys are accepted.
"""

from pathlib import Path

import pytest

CONFIG_NAMES = sorted(path.stem for path in Path(__file__).parent.glob("released/configs/*.toml"))


def append_unknown_table(path):
    with open(path, "a") as file:
        file.write("\n[sentinel]\n")


@pytest.mark.parametrize("config_name", CONFIG_NAMES)
def test_train_accepts_released_config_keys(run_command, config_name):
    recipe, preset = config_name.split(".")
    path = f"configs/{config_name}.toml"
    append_unknown_table(path)
    options = f"--untrained --preset {preset} --config {path} -o out.bcsdk"
    assert "sentinel" in run_command(f"train {recipe} {options}", 2).err


def test_export_accepts_released_spec_keys(run_command):
    append_unknown_table("spec.toml")
    assert "sentinel" in run_command("export --spec spec.toml -o out.bcsdk", 2).err
