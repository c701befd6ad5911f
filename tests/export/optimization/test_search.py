import dataclasses

import numpy as np
import pytest

from bcsdk.bundle.archive import Bundle
from bcsdk.engines.base import RuntimeOptions
from bcsdk_export.optimization.profile import search_fast_profile
from bcsdk_export.optimization.sampling import SamplingOptions, ViewSampler
from bcsdk_export.optimization.search import CascadeSearch
from bcsdk_export.optimization.teacher import Teacher
from support.fast_fixtures import make_sampling_options


@pytest.fixture
def teacher(exact_bundle, ensemble_data):
    with Bundle(exact_bundle) as bundle:
        return Teacher(bundle, [str(ensemble_data)], RuntimeOptions(1, "onnxruntime"))


@pytest.fixture
def copies(teacher):
    """An approximation of each member that runs the member's own graph."""
    return tuple(teacher.create_approximation(member, "fp32") for member in teacher.members)


@pytest.fixture
def search(teacher, copies):
    options = make_sampling_options(light_fp32=1, heavy_fp32=1)
    return CascadeSearch(teacher, copies, ViewSampler(teacher, copies, {}).collect_views(options))


def test_default_timer_measures_each_step(teacher):
    sampler = ViewSampler(teacher, [], {"jpeg": 1})
    seconds = sampler.collect_views(SamplingOptions(0, max_view_count=3)).seconds
    assert seconds.keys() == {"decode", "downscaled_decode", "light", "heavy"}
    assert min(seconds.values()) > 0


def test_search_reads_no_test_image(teacher, held_out_images):
    images = teacher.cohort.image_set.images
    assert [images[row].path for row in teacher.cohort.test] == list(map(str, held_out_images))
    for row in teacher.cohort.test:
        images[row] = None
    assert search_fast_profile(teacher, None, make_sampling_options()).fast.exits


def test_plan_keeps_intermediate_exit_that_no_view_takes(search, copies):
    _, last_exit = search.create_plan([copies]).exits
    assert sorted(network.kind for network in last_exit.state) == ["exact", "fp32"]
    assert last_exit.view_fraction < 0.02


def test_errors_are_narrowed_only_within_change_budget(search, copies):
    errors = np.ones((1, 2, 2))
    assert search.scale_errors(copies, errors, budget=0.005).max() < 1
    assert search.scale_errors(copies, errors, budget=-0.002).max() >= 1


def test_change_budget_grows_with_test_set(teacher, copies, search):
    assert search.change_budget < 1 / 300
    teacher.cohort = dataclasses.replace(teacher.cohort, test=np.arange(1000))
    views = ViewSampler(teacher, copies, {}).collect_views(make_sampling_options())
    assert CascadeSearch(teacher, copies, views).change_budget == pytest.approx(0.01 - 1 / 300)
