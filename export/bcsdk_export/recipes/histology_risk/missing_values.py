"""Prepares the training records so that a missing value at inference carries no evidence."""

from dataclasses import replace

import numpy as np

from bcsdk.types import Array
from bcsdk_export.data.bcsc import RiskRecords, pack_row_keys

_PRIOR_RECORD_COUNT = 50  # a pattern with far fewer records keeps its weights


def neutralize_missingness(records: RiskRecords) -> RiskRecords:
    """Reweight `records` so that each pattern of missing values has the overall prevalence.

    In the BCSC table the pattern identifies the registry's form, and some forms go mostly to
    women with a history of cancer. A missing value in a clinic's record implies nothing similar.
    """
    patterns = np.unique(pack_row_keys(np.isnan(records.rows)), return_inverse=True)[1]
    overall = records.prevalence
    positives = np.bincount(patterns, records.weights * records.labels)
    totals = np.bincount(patterns, records.weights) + _PRIOR_RECORD_COUNT
    prevalence = ((positives + _PRIOR_RECORD_COUNT * overall) / totals)[patterns]
    factors = np.where(records.labels, overall / prevalence, (1 - overall) / (1 - prevalence))
    return replace(records, weights=records.weights * factors)


def append_masked_copies(
    records: RiskRecords, fraction: float, seed: int
) -> tuple[RiskRecords, Array]:
    """Append copies of `fraction` of the rows with random values missing.

    Return the records and the source row of each. BCSC always has the age, and LightGBM treats a
    missing value that it never saw in training as 0, the youngest group. The table also lacks
    the nearly empty records that a clinic may send.
    """
    generator = np.random.default_rng(seed)
    count = len(records.rows)
    probabilities = records.weights / records.weights.sum()
    copies = generator.choice(count, int(count * fraction), p=probabilities)
    source_rows = np.concatenate([np.arange(count), copies])
    extended = records.take(source_rows)
    mask_rates = generator.random((len(copies), 1))  # one per copy, from no values to all
    extended.rows[count:][generator.random(extended.rows[count:].shape) < mask_rates] = np.nan
    extended.weights[count:] = records.weights.mean()
    return extended, source_rows
