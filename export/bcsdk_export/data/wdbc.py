"""The columns of the Wisconsin Diagnostic Breast Cancer table, in each published spelling."""

import numpy as np

from bcsdk.bundle import Column, TableInput
from bcsdk.errors import InputError
from bcsdk.types import Array

_MEASUREMENTS = (
    "radius",
    "texture",
    "perimeter",
    "area",
    "smoothness",
    "compactness",
    "concavity",
    "concave_points",
    "symmetry",
    "fractal_dimension",
)
# For each statistic: Kaggle's spelling, then scikit-learn's, UCI's and others in use.
_TEMPLATES = (
    ("{}_mean", "mean {}", "{}1"),
    ("{}_se", "{} error", "{}2", "se {}", "{} standard error"),
    ("{}_worst", "worst {}", "{}3"),
)
_COLUMN_SPELLINGS = [
    [template.format(measurement) for template in templates]
    for templates in _TEMPLATES
    for measurement in _MEASUREMENTS
]
COLUMNS = tuple(spellings[0] for spellings in _COLUMN_SPELLINGS)

# In WDBC, 1% of the malignant cases have smaller nuclei than the median benign case.
_MAX_SMALL_MALIGNANT_FRACTION = 0.9


def compute_training_range(values: Array) -> tuple[float, float]:
    """Return a column's training range: from half its minimum to twice its maximum, if positive."""
    low = float(np.nanmin(values))
    high = float(np.nanmax(values))
    return low - abs(low) / 2, high + abs(high)


def validate_label_direction(rows: Array, is_malignant: Array) -> None:
    """Raise InputError if the nucleus sizes show that benign and malignant are swapped."""
    areas = rows[:, COLUMNS.index("area_worst")]
    is_small = areas[is_malignant] < np.median(areas[~is_malignant])
    if is_small.mean() > _MAX_SMALL_MALIGNANT_FRACTION:
        raise InputError(
            "the labels seem reversed: 1 is read as malignant, but those cases have the smaller "
            "nuclei. In scikit-learn's copy 0 is malignant; write the labels as B and M"
        )


def create_table_input(rows: Array | None = None) -> TableInput:
    """Create the WDBC input spec. With training `rows`, each column gets its training range."""
    columns = tuple(
        Column(
            name=name,
            aliases=tuple(aliases),
            training_range=None if rows is None else compute_training_range(rows[:, index]),
        )
        for index, (name, *aliases) in enumerate(_COLUMN_SPELLINGS)
    )
    return TableInput(columns=columns, headerless_layouts=(("id", "diagnosis", *COLUMNS),))
