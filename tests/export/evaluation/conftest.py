import csv
import json

import pytest

from bcsdk.bundle.input_spec import Column, InputSpec, TableInput
from bcsdk.bundle.manifest import Decision, OperatingPoint, SelfTestCase
from bcsdk.stages import Select
from support.bundles import write_image_bundle
from support.cli import run_cli


@pytest.fixture
def run_evaluate():
    """A function that runs `bcsdk evaluate`. It returns the JSON report, or stderr for status 2."""

    def run_command(*argv, status=0):
        completed = run_cli("evaluate", *argv, "--json", "--threads", "1", in_process=True)
        assert completed.returncode == status, completed.stderr
        return completed.stderr if status == 2 else json.loads(completed.stdout)

    return run_command


@pytest.fixture
def write_table(tmp_path):
    """A function that writes a CSV file with one column per keyword."""

    def write_columns(name="data.csv", **columns):
        with open(tmp_path / name, "w", newline="") as file:
            csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
        return tmp_path / name

    return write_columns


@pytest.fixture
def write_identity_bundle(tmp_path):
    """A function that writes a bundle whose probabilities are its input columns p0, p1, etc."""

    def write_bundle(classes=("benign", "malignant"), malignant=("malignant",), **changes):
        names = [f"p{index}" for index in range(len(classes))]
        row = dict.fromkeys(names, 1 / len(classes))
        points = {"standard": OperatingPoint(0.5, (0.4, 0.6))}
        return write_image_bundle(
            tmp_path / f"{'-'.join(classes)}.bcsdk",
            classes=classes,
            malignant=malignant,
            inputs=InputSpec(table=TableInput(columns=tuple(Column(name=name) for name in names))),
            stages=(Select(inputs=("table",), outputs=("p",), columns=(*range(len(names)),)),),
            decisions={"identity": Decision(probabilities="p", operating_points=points)},
            self_test=(SelfTestCase(row=row, expected={"identity": tuple(row.values())}),),
            **changes,
        )

    return write_bundle
