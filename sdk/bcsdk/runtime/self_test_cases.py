"""The synthetic cases that a bundle carries, and the record of the self-tests that have passed."""

from collections.abc import Callable, Iterable

import numpy as np

from bcsdk.bundle import Bundle, Manifest
from bcsdk.errors import BundleError, Error
from bcsdk.inputs.parser import CaseParser
from bcsdk.runtime.pipeline import ExactRunner, Pipeline
from bcsdk.runtime.results import Result
from bcsdk.runtime.sessions import SessionPool
from bcsdk.system import cache

TOLERANCE = 1e-4
# Image preprocessing can differ by one gray level between CPUs, which changes a network's output.
IMAGE_TOLERANCE = 2e-3
_CACHE_KIND = "self-tests"


def get_self_test_cases(bundle: Bundle) -> list[dict[str, float | str | bytes]]:
    """Return the self-test cases in the form that `Model.predict` takes."""
    return [
        bundle.manifest.inputs.to_case(case.row)
        | ({"image": bundle.read_file(case.image)} if case.image else {})
        for case in bundle.manifest.self_test
    ]


def compare_self_test_results(
    manifest: Manifest, rule: str, results: Iterable[Result], backend_name: str
) -> float:
    """Return the largest difference of `results` from the expected probabilities.

    Raise BundleError, with `backend_name` in the message, if one exceeds its tolerance.
    """
    max_difference = 0.0
    for number, (case, result) in enumerate(zip(manifest.self_test, results, strict=True), 1):
        prefix = f"self-test case {number} failed on {backend_name}"
        expected = case.expected.get(rule, ())
        if result.probabilities is None or len(result.probabilities) != len(expected):
            raise BundleError(f"{prefix}: {result.error or 'it has no expected probabilities'}")
        difference = float(np.abs(np.subtract([*result.probabilities.values()], expected)).max())
        if not difference <= (IMAGE_TOLERANCE if case.image else TOLERANCE):
            raise BundleError(f"{prefix}: a probability is off by {difference:.2g}")
        max_difference = max(max_difference, difference)
    return max_difference


def find_engine_failure(bundle: Bundle, runner: ExactRunner) -> str | None:
    """Run the self-test on a runner that uses the native engine, and describe the first failure."""
    try:
        batch = CaseParser(bundle.manifest.inputs).parse_cases(get_self_test_cases(bundle))
        results = map(Pipeline(runner).predict_batch, batch.split_by_files(1))
        compare_self_test_results(
            bundle.manifest, runner.rule, [r for part in results for r in part], "native"
        )
    except Error as error:
        return str(error)
    return None


def find_failure_once(
    bundle: Bundle, sessions: SessionPool, subject: object, find_failure: Callable[[], str | None]
) -> str | None:
    """Call `find_failure`, unless the test of `subject` has passed on this CPU and engines."""

    def get_entry_name() -> str:
        return cache.compute_fingerprint(bundle.digest, subject, sessions.list_graph_settings())

    if cache.read_entry(_CACHE_KIND, get_entry_name()) is not None:
        return None
    if (failure := find_failure()) is None:
        cache.write_entry(_CACHE_KIND, get_entry_name(), b"")  # loading may have changed an engine
    return failure
