"""How a profile agrees with exact: `python -m bcsdk_bench.agreement BUNDLE INPUT...`."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import click
import numpy as np

from bcsdk.cli import options
from bcsdk.errors import Error, UsageError
from bcsdk.inputs.batch import CaseBatch
from bcsdk.inputs.files import read_paths
from bcsdk.loading import LoadOptions, load_model
from bcsdk.reporting.text import align_columns
from bcsdk.runtime.model import Model


@dataclass
class Agreement:
    """The differences of a profile's results from those of the exact profile."""

    case_count: int = 0
    error_count: int = 0  # cases that fail under both profiles, and are not in `case_count`
    label_mismatch_count: int = 0  # includes a case that fails under only one
    review_mismatch_count: int = 0  # a difference in any review reason
    max_probability_difference: float = 0.0
    recheck_count: int = 0  # cases that took no early exit


def measure_agreement(model: Model, batches: Iterable[CaseBatch]) -> Agreement:
    """Predict `batches` under the profile of `model` and under exact, and compare the results."""
    agreement = Agreement()
    for batch in model.split_batches(batches):
        results = model.predict_batch(batch)
        exits = results.exit_indices
        for index, pair in enumerate(
            zip(results, model.predict_batch(batch, exact=True), strict=True)
        ):
            actual, expected = pair
            if actual.error and expected.error:
                agreement.error_count += 1
                continue
            agreement.case_count += 1
            agreement.label_mismatch_count += actual.label != expected.label
            agreement.review_mismatch_count += actual.reasons != expected.reasons
            agreement.recheck_count += exits is None or bool(np.isnan(exits[index]))
            if actual.probability is not None and expected.probability is not None:
                agreement.max_probability_difference = max(
                    agreement.max_probability_difference,
                    abs(actual.probability - expected.probability),
                )
    return agreement


@click.command()
@options.bundle_argument()
@options.inputs_argument("An image, manifest or directory.")
@options.model_options
def agreement_command(bundle_path: str, inputs: tuple[str, ...], **load_options: Any) -> None:
    """Compare a profile, by default balanced, with exact. Exit with 1 if a result differs."""
    load_options["profile"] = load_options["profile"] or "balanced"
    try:
        model = load_model(bundle_path, LoadOptions(allow_untrained=True, **load_options))
        if model.profile == "exact":
            raise UsageError("the exact profile runs, so there is nothing to compare")
        agreement = measure_agreement(model, read_paths(inputs, model.parser))
        if not agreement.case_count:
            raise UsageError("none of the inputs is a valid case")
    except Error as error:
        raise click.UsageError(str(error)) from None
    rows = [
        ("profile", model.profile),
        ("cases", f"{agreement.case_count}, and {agreement.error_count} that failed"),
        ("label mismatches", str(agreement.label_mismatch_count)),
        ("review mismatches", str(agreement.review_mismatch_count)),
        ("largest probability difference", f"{agreement.max_probability_difference:.2g}"),
        (
            "rechecked" if model.profile == "balanced" else "took no exit",
            f"{agreement.recheck_count / agreement.case_count:.1%}",
        ),
    ]
    print(align_columns(rows))
    sys.exit(1 if agreement.label_mismatch_count or agreement.review_mismatch_count else 0)


if __name__ == "__main__":
    agreement_command()
