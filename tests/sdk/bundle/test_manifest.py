"""Resolution of rules and operating points."""

import pytest
from msgspec.structs import replace

from bcsdk import UsageError
from bcsdk.bundle.archive import Bundle
from bcsdk.bundle.manifest import OperatingPoint
from support.bundles import write_image_bundle


@pytest.fixture
def manifest(tmp_path):
    with Bundle(write_image_bundle(tmp_path / "a.bcsdk")) as bundle:
        first = bundle.manifest.decisions["net"]
        second = replace(first, operating_points={"strict": OperatingPoint(0.9, (0.8, 1))})
        return replace(bundle.manifest, decisions={"first": first, "second": second})


def test_defaults_are_first_rule_and_its_first_operating_point(manifest):
    assert (manifest.resolve_rule(), manifest.resolve_operating_point()) == ("first", "standard")
    assert manifest.resolve_operating_point("second") == "strict"
    assert manifest.resolve_operating_point(None, "screening") == "screening"


def test_unknown_names_are_rejected_with_valid_choices(manifest):
    with pytest.raises(UsageError, match="rule must be one of first, second; got 'third'"):
        manifest.get_decision("third")
    with pytest.raises(UsageError, match="operating point must be one of strict; got 'standard'"):
        manifest.resolve_operating_point("second", "standard")
