"""Strided views, against NumPy's."""

import numpy as np
import pytest

from bcsdk.engines.native.views import collapse_repeats, create_view, merge_axes

SHAPE = (2, 4, 6, 3)
ADDRESSES = np.arange(np.prod(SHAPE)).reshape(SHAPE)


def list_addresses(view):
    return view.offset + np.tensordot(view.strides, np.indices(view.shape), 1)


def create_random_view(seed):
    """Return a transposed and sliced view, and the same of `ADDRESSES`."""
    rng = np.random.default_rng(seed)
    axes = (0, *rng.permutation([1, 2, 3]))
    axis, start, step = rng.integers([1, 0, 1], [4, 3, 3])
    array = ADDRESSES.transpose(axes)
    indices = range(start, array.shape[axis], step)
    return create_view(SHAPE).transpose(axes).slice(axis, indices), array.take(indices, axis)


def test_views_address_the_same_values_as_numpy():
    for view, expected in map(create_random_view, range(100)):
        np.testing.assert_array_equal(list_addresses(view), expected)
        (merged,) = merge_axes([view], [1, 2, 3], 5)
        np.testing.assert_array_equal(list_addresses(merged).ravel(), expected.ravel())


def test_reshape_keeps_row_major_order_or_declines():
    copy_count = 0
    for view, expected in map(create_random_view, range(100)):
        assert view.reshape((2, 1, *view.shape[1:])) is not None
        if flat := view.reshape((2, expected[0].size)):
            np.testing.assert_array_equal(list_addresses(flat), expected.reshape(2, -1))
        else:
            copy_count += 1
    assert 0 < copy_count < 100


def test_broadcast_repeats_an_axis():
    view = create_view(SHAPE).slice(2, range(1, 2)).broadcast(SHAPE)
    np.testing.assert_array_equal(
        list_addresses(view), np.broadcast_to(ADDRESSES[:, :, 1:2], SHAPE)
    )


def test_axes_merge_only_if_they_do_in_every_view():
    whole, repeated = create_view(SHAPE), create_view((2, 1, 6, 3)).broadcast(SHAPE)
    assert merge_axes([whole], [1, 2, 3], 3)[0].shape == (2, 1, 72)
    assert merge_axes([whole, repeated], [1, 2, 3], 3)[0].shape == (2, 4, 18)
    with pytest.raises(ValueError, match="more than 2 axes"):
        merge_axes([whole, repeated], [1, 2, 3], 2)


def test_collapse_repeats_undoes_broadcasting():
    array = np.arange(3).reshape(3, 1)
    assert collapse_repeats(np.broadcast_to(array, (5, 3, 7))).tolist() == [array.tolist()]
