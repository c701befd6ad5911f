import zipfile

import numpy as np
import pytest

from bcsdk.errors import InputError
from bcsdk.stages import Sinkhorn
from bcsdk_export.data.bcsc import read_risk_records
from bcsdk_export.metrics.classification import GroundTruth
from bcsdk_export.recipes.histology_risk.missing_values import neutralize_missingness
from bcsdk_export.recipes.histology_risk.risk_model import (
    RiskConfig,
    assign_record_folds,
    fit_risk_model,
    validate_records,
)
from bcsdk_export.recipes.histology_risk.simulation import fit_sinkhorn, simulate_pairs
from support.tables import RISK_COLUMN_NAMES, compute_true_risk, create_risk_table

HEADER = ",".join([*RISK_COLUMN_NAMES, "breast_cancer_history", "count"]) + "\n"
ROWS = "9,1,0,1,3,1,1,2,3,0,0,7\n9,1,0,1,3,1,1,2,3,1,1,2\n4,9,1,0,0,2,0,1,1,0,9,50\n"


def parse_table(tmp_path, text):
    (tmp_path / "risk.csv").write_text(text)
    return read_risk_records(str(tmp_path / "risk.csv"))


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    return parse_table(tmp_path_factory.mktemp("risk"), create_risk_table(8000)).select_columns(
        RISK_COLUMN_NAMES[:-1]
    )


def test_reader_merges_files_and_skips_duplicate_file(tmp_path):
    (tmp_path / "1.csv").write_text(HEADER + ROWS)
    (tmp_path / "README.txt").write_text("terms of use")
    for name, rows in [("1", ROWS), ("2", "9,1,0,1,3,1,1,2,3,0,0,4\n9,9,0,1,3,1,1,2,3,0,0,1\n")]:
        with zipfile.ZipFile(tmp_path / f"{name}.zip", "w") as archive:
            archive.writestr(f"{name}.csv", HEADER + rows)
    records = read_risk_records(str(tmp_path))
    assert sorted(zip(records.labels, records.weights, strict=True)) == [(0, 1), (0, 11), (1, 2)]
    assert (records.rows[:, 0] == 9).all()  # an age group, where a race of 9 is unknown
    assert np.isnan(records.rows[:, 1]).sum() == 1
    assert len(np.unique(records.get_group_keys())) == 2


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("breast_cancer_history", "outcome", "breast_cancer_history is missing"),
        ("bmi_group", "size", "missing or all unknown: bmi_group"),
        ("count", "cuont", "looks like count"),
        (",1,1,2\n", ",1,0,2\n", "0 and others with 1"),
        (",7\n", ",\n", "count must be"),
        (",7\n", ",-7\n", "count must be"),
        ("9,1,0", "14,1,0", "row 2: age_group_5_years must be one of"),
    ],
)
def test_reader_rejects_invalid_table(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        parse_table(tmp_path, (HEADER + ROWS).replace(old, new, 1))


def test_validation_rejects_too_few_records(tmp_path):
    with pytest.raises(InputError, match="too few risk records"):
        validate_records(parse_table(tmp_path, HEADER + ROWS), RiskConfig())


def test_equal_predictors_share_one_fold(records):
    fold = assign_record_folds(records, 5, 0)
    keys = records.get_group_keys()
    assert len(np.unique(keys)) < len(fold)
    assert len(set(zip(keys, fold, strict=True))) == len(np.unique(keys))


def test_model_recovers_true_risk_and_ignores_missingness(records):
    config = RiskConfig(leaves=4)
    neutral = fit_risk_model(neutralize_missingness(records), config, 0)
    rows = records.rows[~np.isnan(records.rows).any(axis=1)]
    truth = compute_true_risk(rows[:, 0], rows[:, 2])
    assert np.abs(neutral.predict_proba(rows)[:, 1] - truth).mean() < 0.04

    def predict_mean_without(fitted, name):
        return fitted.predict_proba(np.where(np.equal(RISK_COLUMN_NAMES[:-1], name), np.nan, rows))[
            :, 1
        ].mean()

    for name in ("current_hrt", "age_group_5_years"):
        assert predict_mean_without(neutral, name) == pytest.approx(truth.mean(), abs=0.06)
    assert (
        predict_mean_without(fit_risk_model(records, config, 0), "current_hrt") > truth.mean() + 0.2
    )


@pytest.mark.parametrize(("image_margin", "low", "high"), [(0.0, 0.8, 1.0), (0.499, 0.0, 0.0)])
def test_fitted_fusion_weights_follow_usefulness_of_risk(records, image_margin, low, high):
    labels = np.arange(600) % 2
    truth = GroundTruth(labels, ("benign", "malignant"), ("malignant",), np.arange(600))
    image = 0.5 + image_margin * (2 * labels - 1)
    risk = compute_true_risk(records.rows[:, 0], records.rows[:, 2])
    pairs = simulate_pairs(image, truth, np.arange(600), risk, records, 0)
    assert pairs.risk[labels == 1, 1].mean() > pairs.risk[labels == 0, 1].mean()
    stage = Sinkhorn(
        inputs=("a", "b"),
        outputs=("c",),
        image_prior=0.5,
        risk_prior=records.prevalence,
        up=0,
        down=0,
    )
    fitted = fit_sinkhorn(pairs, stage)
    assert low <= fitted.down <= fitted.up <= high


def test_reader_parses_published_table(real_data):
    records = read_risk_records(str(real_data / "bcsc"))
    assert records.weights.sum() == 1_670_171  # of 2,033,697; the others' target is unknown
    assert records.prevalence == pytest.approx(0.1035, abs=1e-4)
