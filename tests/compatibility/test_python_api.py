"""Documented Python names, their parameters and their attributes."""

import inspect
import pkgutil

import bcsdk
from bcsdk.images import read_picture

SNAPSHOT = "python_api.json"


def test_name_keeps_its_path_and_parameters(snapshot_key, expected):
    definition = pkgutil.resolve_name(snapshot_key)
    actual = list(inspect.signature(definition).parameters) if expected else []
    assert actual[: len(expected)] == expected


def test_model_has_documented_attributes():
    model = bcsdk.load("fast.bcsdk", threads=1, profile="exact")
    assert model.classes == ("benign", "malignant")
    assert (model.columns, model.profile, model.fallback) == ((), "exact", None)


def test_picture_has_documented_attributes():
    image = read_picture("images/0.jpg")
    assert (image.pixels.shape, image.objection, image.full_field) == ((64, 64, 3), None, False)


def test_errors_share_one_base_class():
    errors = bcsdk.InputError, bcsdk.BundleError, bcsdk.UsageError, bcsdk.LinkError
    assert [error for error in errors if not issubclass(error, bcsdk.Error)] == []
