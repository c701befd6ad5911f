"""The Breast Cancer Surveillance Consortium's risk factor table, and clinical aliases for it."""

import os
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from bcsdk.bundle import BinnedMeasurement, Column, InputSpec, TableInput
from bcsdk.errors import InputError
from bcsdk.inputs.files import walk_directory
from bcsdk.inputs.tables.binding import ColumnAliases
from bcsdk.inputs.tables.reader import read_table
from bcsdk.types import Array
from bcsdk_export.common.progress import logger
from bcsdk_export.data.labels import raise_data_errors
from bcsdk_export.data.tables import compute_digest

BIOPSY_COLUMN = "biophx"
TARGET_COLUMN = "breast_cancer_history"

_UNKNOWN_CODE = 9
_NO = ("no", "n", "false")
_YES = ("yes", "y", "true")


def _create_coded_column(name: str, labels: dict[int, tuple[str, ...]], **fields: Any) -> Column:
    return Column(
        name=name,
        codes=tuple(labels),
        unknown_code=_UNKNOWN_CODE,
        category_labels={label: code for code in labels for label in labels[code]},
        **fields,
    )


def _create_boolean_column(name: str, *aliases: str) -> Column:
    return _create_coded_column(name, {0: (*_NO, "none"), 1: _YES}, aliases=aliases)


def _create_measurement(
    names: str, low: float, high: float, edges: tuple[int, ...], codes: tuple[int, ...]
) -> BinnedMeasurement:
    name, *aliases = names.split()
    return BinnedMeasurement(
        name=name, aliases=tuple(aliases), low=low, high=high, edges=edges, codes=codes
    )


_AGE_GROUPS = tuple(range(1, 14))
# The range of each measurement excludes its column's codes and placeholders such as 999, so that a
# code is never read as a measurement. The one overlap is menarche at age 9.
PREDICTORS = (
    Column(  # code 9 is an age group here, not "unknown"
        name="age_group_5_years",
        codes=_AGE_GROUPS,
        measurement=_create_measurement(
            "age age_years age_in_years patient_age", 18, 120, (*range(30, 90, 5),), _AGE_GROUPS
        ),
    ),
    _create_coded_column(
        "race_eth",
        {
            1: ("white", "caucasian"),
            2: ("black", "african american"),
            3: ("asian", "pacific islander", "asian/pacific islander"),
            4: ("native american", "american indian"),
            5: ("hispanic", "latina"),
            6: ("other", "mixed"),
        },
        label_aliases=("race", "ethnicity", "race_ethnicity"),
    ),
    _create_boolean_column(
        "first_degree_hx", "family_history", "family_hx", "first_degree_history"
    ),
    _create_coded_column(
        "age_menarche",
        dict.fromkeys((0, 1, 2), ()),
        measurement=_create_measurement(
            "age_at_menarche menarche_age menarche", 6, 25, (12, 14), (2, 1, 0)
        ),
    ),
    _create_coded_column(
        "age_first_birth",
        dict.fromkeys((0, 1, 2, 3), ()) | {4: ("nulliparous", "no births", "none")},
        measurement=_create_measurement(
            "age_at_first_birth first_birth_age", 10, 65, (20, 25, 30), (0, 1, 2, 3)
        ),
    ),
    _create_coded_column(
        "BIRADS_breast_density",
        {
            1: ("A", "fatty", "almost entirely fatty"),
            2: ("B", "scattered", "scattered fibroglandular"),
            3: ("C", "heterogeneously dense"),
            4: ("D", "extremely dense"),
        },
        aliases=("density", "breast_density", "birads_density"),
    ),
    _create_boolean_column("current_hrt", "hrt", "hormone_therapy"),
    _create_coded_column(
        "menopaus",
        {
            1: ("pre", "premenopausal", "peri", "perimenopausal", *_NO),
            2: ("post", "postmenopausal", *_YES),
            3: ("surgical",),
        },
        # These accept labels only: in a clinic's table 1 means "yes", and in BCSC "premenopausal".
        label_aliases=("menopause", "menopausal", "menopausal_status", "postmenopausal"),
    ),
    _create_coded_column(
        "bmi_group",
        dict.fromkeys((1, 2, 3, 4), ()),
        measurement=_create_measurement(
            "bmi body_mass_index bmi_kg_m2 bmi_kg_m²", 10, 90, (25, 30, 35), (1, 2, 3, 4)
        ),
    ),
    _create_boolean_column(BIOPSY_COLUMN, "previous_biopsy", "prior_biopsy", "biopsy_history"),
)
_TRAINING_TABLE = TableInput(
    columns=(*PREDICTORS, _create_boolean_column(TARGET_COLUMN), Column(name="count")),
    allow_missing=True,
)


@dataclass(frozen=True)
class RiskRecords:
    """The distinct combinations of codes and label, each weighted by its record count."""

    columns: tuple[Column, ...]
    rows: Array  # NaN for an unknown value
    labels: Array
    weights: Array

    @property
    def column_names(self) -> list[str]:
        """The name of each column of `rows`."""
        return [column.name for column in self.columns]

    @property
    def prevalence(self) -> float:
        """The fraction of records with label 1."""
        return float(np.average(self.labels, weights=self.weights))

    def take(self, rows: Array) -> Self:
        """Select rows by index or by mask."""
        return replace(
            self, rows=self.rows[rows], labels=self.labels[rows], weights=self.weights[rows]
        )

    def select_columns(self, names: list[str]) -> Self:
        """Keep only the columns in `names`, and merge the rows that become equal."""
        indices = [self.column_names.index(name) for name in names]
        rows = self.rows[:, indices]
        _, first_rows, inverse = np.unique(
            pack_row_keys(rows) * 2 + self.labels, return_index=True, return_inverse=True
        )
        columns = tuple(self.columns[index] for index in indices)
        weights = np.bincount(inverse, self.weights)
        return type(self)(columns, rows[first_rows], self.labels[first_rows], weights)

    def get_group_keys(self) -> Array:
        """Return the group of each row for cross-validation: its combination of codes.

        BIOPSY_COLUMN is excluded, so that the models with and without it get the same folds.
        """
        return pack_row_keys(self.rows[:, [name != BIOPSY_COLUMN for name in self.column_names]])


def pack_row_keys(rows: Array) -> Array:
    """Pack each row of codes into one integer, with 4 bits per column and 15 for NaN."""
    codes = np.nan_to_num(rows, nan=15).astype(np.int64)
    return np.asarray(codes @ 16 ** np.arange(rows.shape[1]))


def read_risk_records(path: str) -> RiskRecords:
    """Read a table, a zip of tables, or a directory of either.

    Without a `count` column, each row is one record.
    """
    tables: dict[str, Array] = {}
    for file_path in walk_directory(path, _is_table_name) if os.path.isdir(path) else [path]:
        if isinstance(file_path, OSError):
            raise InputError(f"{file_path.filename}: {file_path.strerror}")
        for name, table in _read_tables(file_path).items():
            # A directory may hold both a zip and the files extracted from it.
            if tables.setdefault(compute_digest(table), table) is not table:
                logger.warning("%s: skipped, because it duplicates another table", name)
    if not tables:
        raise InputError(f"{path}: the directory contains no CSV or zip file")
    table = np.concatenate(list(tables.values()))
    table = table[~np.isnan(table[:, -2]) & (table[:, -1] > 0)]
    if len(np.unique(table[:, -2])) < 2:
        raise InputError(f"{path}: training needs records with {TARGET_COLUMN} 0 and others with 1")
    records = RiskRecords(PREDICTORS, table[:, :-2], table[:, -2].astype(np.int64), table[:, -1])
    names = records.column_names
    empty = [name for index, name in enumerate(names) if np.isnan(table[:, index]).all()]
    if missing := [name for name in empty if name != BIOPSY_COLUMN]:
        raise InputError(f"{path}: these columns are missing or all unknown: {', '.join(missing)}")
    return records.select_columns([name for name in names if name not in empty])


def _is_table_name(name: str) -> bool:
    return name.lower().endswith((".csv", ".zip"))


def _read_tables(path: str) -> dict[str, Array]:
    """Read each table of a file. Its columns are the predictors, the target and the count."""
    chunks: dict[str, list[Array]] = {}
    row_numbers: dict[str, list[int]] = {}
    for batch in read_table(path, ColumnAliases(InputSpec(table=_TRAINING_TABLE))):
        raise_data_errors(
            [batch.add_source_location(row, error) for row, error in sorted(batch.errors.items())]
        )
        assert batch.table is not None
        chunks.setdefault(batch.origin, []).append(batch.table)
        row_numbers.setdefault(batch.origin, []).extend(batch.row_numbers)
    tables = {name: np.concatenate(arrays) for name, arrays in chunks.items()}
    for name, table in tables.items():
        counts = table[:, -1]
        if np.isnan(table[:, -2]).all():
            raise InputError(f"{name}: the column {TARGET_COLUMN} is missing or all unknown")
        if np.isnan(counts).all():
            counts[:] = 1
        if not (counts >= 0).all():
            row_number = row_numbers[name][np.argmin(counts >= 0)]
            raise InputError(f"{name}, row {row_number}: count must be 0 or more, and not missing")
    return tables
