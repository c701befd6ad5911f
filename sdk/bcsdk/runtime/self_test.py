"""Check a bundle on this device against the synthetic cases that it carries."""

from bcsdk.bundle import Bundle, wrap_bundle_errors
from bcsdk.engines.base import RuntimeOptions
from bcsdk.errors import BundleError
from bcsdk.runtime.executor import create_local_executor
from bcsdk.runtime.model import Model, create_local_model
from bcsdk.runtime.self_test_cases import compare_self_test_results, get_self_test_cases


def run_self_test(bundle: Bundle, options: RuntimeOptions) -> float:
    """Run `run_model_self_test` for every rule, and return the largest difference."""
    return max(
        run_model_self_test(bundle, create_local_model(bundle, options, rule=rule))
        for rule in bundle.manifest.decisions
    )


def run_model_self_test(bundle: Bundle, model: Model, backend_name: str | None = None) -> float:
    """Return the largest difference from the expected probabilities under the exact profile.

    Raise BundleError if one exceeds its tolerance. The message names `backend_name`, by default
    the model's engine.
    """
    with wrap_bundle_errors(bundle.origin):
        if not bundle.manifest.self_test:
            raise BundleError("it has no self-test cases")
        batches = model.split_batches([model.parser.parse_cases(get_self_test_cases(bundle))])
        results = [result for batch in batches for result in model.predict_batch(batch, exact=True)]
        backend_name = backend_name or model.options.engine_name
        return compare_self_test_results(bundle.manifest, model.rule, results, backend_name)


def run_balanced_self_test(bundle: Bundle, options: RuntimeOptions) -> None:
    """Raise BundleError if an INT16 error exceeds its margin, where INT16 would run."""
    if bundle.manifest.balanced and options.get_int16_options():
        from bcsdk.runtime.early_exit.balanced import find_margin_failure

        for rule in bundle.manifest.decisions:
            executor = create_local_executor(bundle, options, rule=rule, profile="balanced")
            # Loading skips the self-test if an earlier pass is cached, so run it again.
            runner = executor.balanced_runner
            if reason := find_margin_failure(bundle, runner) if runner else executor.fallback:
                with wrap_bundle_errors(bundle.origin):
                    raise BundleError(reason)


def run_fast_self_test(bundle: Bundle, options: RuntimeOptions) -> None:
    """Raise BundleError if the bundle has a fast profile that cannot run on this CPU."""
    if (fast := bundle.manifest.fast) and options.device == "cpu":
        from bcsdk.runtime.early_exit.eligibility import find_self_test_failure

        executor = create_local_executor(
            bundle, options, rule=fast.rule, operating_point=fast.operating_point, profile="fast"
        )
        # Loading skips the self-test if an earlier pass is cached, so run it again.
        runner = executor.cascade_runner
        if reason := find_self_test_failure(bundle, runner) if runner else executor.fallback:
            with wrap_bundle_errors(bundle.origin):
                raise BundleError(reason)
