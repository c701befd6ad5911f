"""Session fixtures for the bundle of `support.ensemble`, with each profile.

Every test run loads this plugin, so it imports the training libraries only inside functions.
"""

import pytest

_DEFAULT_MILLISECONDS = {"decode": 1, "downscaled_decode": 1, "light": 10, "heavy": 50}


def make_sampling_options(**milliseconds):
    """Return options whose timer reports fixed times, so that the search is machine-independent.

    Each keyword names a network or a decode step. Other approximations are too slow to be selected.
    """
    from bcsdk_export.optimization.sampling import SamplingOptions

    def get_fixed_seconds(name, _function, _image_count):
        return (_DEFAULT_MILLISECONDS | milliseconds).get(name, 999) / 1000

    return SamplingOptions(cpu_seconds=120, max_pass_count=3, timer=get_fixed_seconds)


@pytest.fixture(scope="session")
def ensemble_data(tmp_path_factory):
    """The manifest of 260 labeled images."""
    from support.ensemble import write_dataset

    return write_dataset(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def exact_bundle(ensemble_data):
    """A bundle without a fast profile, whose card lists the first 100 images as training data."""
    from support.ensemble import write_ensemble

    return write_ensemble(ensemble_data.parent / "exact.bcsdk", ensemble_data)


@pytest.fixture(scope="session")
def held_out_images(ensemble_data):
    """The paths of the test set of `exact_bundle`."""
    return [ensemble_data.parent / f"{index}.jpg" for index in range(100, 260)]


@pytest.fixture(scope="session")
def run_optimizer(ensemble_data):
    """A function that optimizes a bundle with fixed times. It returns whether fast was added.

    Without `balanced` the output has no such profile, so its default is exact on every CPU.
    """
    from bcsdk.bundle.archive import Bundle
    from bcsdk.loading import LoadOptions
    from bcsdk_export.common.threads import limit_threads
    from bcsdk_export.optimization.profile import add_fast_profile
    from bcsdk_export.optimization.teacher import Teacher

    def optimize_bundle(
        source, output, *, student=None, device="cpu", balanced=False, **milliseconds
    ):
        options = LoadOptions(device=device).to_runtime_options()
        with (
            limit_threads(options.threads, library_thread_count=1),
            pytest.MonkeyPatch.context() as patch,
        ):
            if not balanced:
                patch.setattr(Teacher, "add_balanced_profile", lambda _, manifest: manifest)
            with Bundle(source) as bundle:
                teacher = Teacher(bundle, [str(ensemble_data)], options)
            sampling = make_sampling_options(**milliseconds)
            return (
                add_fast_profile(teacher, student, sampling, str(output)).manifest.fast is not None
            )

    return optimize_bundle


@pytest.fixture(scope="session")
def fast_bundle(exact_bundle, run_optimizer):
    """`exact_bundle` with a fast profile."""
    path = exact_bundle.parent / "fast.bcsdk"
    assert run_optimizer(exact_bundle, path, heavy_int8=15, heavy_bfloat16=30)
    return path


@pytest.fixture(scope="session")
def balanced_bundle(exact_bundle, ensemble_data):
    """`exact_bundle` with a balanced profile."""
    from bcsdk.bundle.archive import Bundle
    from bcsdk_export.optimization.balanced_only import write_balanced_bundle

    path = exact_bundle.parent / "balanced.bcsdk"
    with Bundle(exact_bundle) as bundle:
        assert write_balanced_bundle(bundle, [str(ensemble_data)], str(path)).balanced
    return path


@pytest.fixture
def fast_int16(monkeypatch):
    """Make balanced the default profile on any CPU."""
    monkeypatch.setattr("bcsdk_kernels.network.has_fast_int16", lambda: True)
