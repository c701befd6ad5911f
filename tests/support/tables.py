"""Tables for tests: WDBC rows, and synthetic BCSC records from a known risk model."""

import numpy as np
from scipy.special import expit
from sklearn.datasets import load_breast_cancer

from bcsdk_export.data.bcsc import PREDICTORS, TARGET_COLUMN
from bcsdk_export.data.wdbc import COLUMNS

WDBC = load_breast_cancer()
RISK_COLUMN_NAMES = [column.name for column in PREDICTORS]


def create_wdbc_cells(count=6):
    """Return a header and rows of text, id first. Every 100th case is used, to get both classes."""
    rows = WDBC.data[np.arange(count) * 100 % len(WDBC.data)]
    return [["id", *COLUMNS], *([f"c{i}", *map(repr, r)] for i, r in enumerate(rows.tolist()))]


def to_csv(cells, separator=","):
    return "".join(separator.join(row) + "\n" for row in cells)


def compute_true_risk(age, family):
    return expit(-4 + 0.3 * age + 1.2 * family)


def create_risk_table(count=3000, seed=0):
    """Return CSV text in which an unknown `current_hrt` is correlated with the target."""
    rng = np.random.default_rng(seed)
    codes = {column.name: rng.choice(column.codes, count) for column in PREDICTORS}
    risk = compute_true_risk(codes["age_group_5_years"], codes["first_degree_hx"])
    target = rng.random(count) < risk
    codes["biophx"] = (target | (rng.random(count) < 0.2)).astype(int)
    codes["current_hrt"][rng.random(count) < np.where(target, 0.4, 0.04)] = 9
    rows = np.column_stack([np.full(count, 2015), *codes.values(), target, np.full(count, 2)])
    header = ["year", *RISK_COLUMN_NAMES, TARGET_COLUMN, "count"]
    return to_csv([header, *(map(str, row) for row in rows)])
