"""How a risk record shifts a prediction, and when that flags it for review."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bcsdk.bundle.manifest import Decision, OperatingPoint
from bcsdk.runtime.decision import NO_IMAGE, RISK_LOWERS, RISK_RAISES, DecisionPolicy
from bcsdk.stages import Sinkhorn
from bcsdk_export.common.threads import create_training_context
from bcsdk_kernels.stages import shift_prior

CLASSES = ("benign", "malignant")
NAMES = {"inputs": ("image", "risk"), "outputs": ("fused",)}
probabilities = st.floats(0, 1)


def fuse_pair(image, risk, up=0.5, down=0.2):
    stage = Sinkhorn(**NAMES, image_prior=0.6, risk_prior=0.1, up=up, down=down)
    inputs = [None if value is None else np.array([[1 - value, value]]) for value in (image, risk)]
    return stage.build(create_training_context())(*inputs)[0, 1]


def classify_case(image, risk, threshold=0.5, **weights):
    decision = Decision(
        probabilities="fused",
        operating_points={"only": OperatingPoint(threshold, (threshold, threshold))},
        members={"image": "image", "risk": "risk"},
        biopsy="image",
    )
    policy = DecisionPolicy(decision, CLASSES, CLASSES[1:])
    probability = fuse_pair(image, risk, **weights)
    inputs = {"fused": probability, "image": image, "risk": risk}
    labels, _, flags, _ = policy.classify_values(
        {name: np.array([[1 - p, p]]) for name, p in inputs.items() if p is not None}
    )
    return CLASSES[labels[0]], [
        reason for reason, is_set in zip(policy.review_reasons, flags[0], strict=True) if is_set
    ]


def test_prior_shift_follows_bayes_rule():
    # Evidence three times as likely under cancer: odds 1:9 become 1:3, and 3:2 become 9:2.
    shifted = shift_prior(np.array([0, 0.1, 0.25, 1]), 0.1, 0.6)
    assert shifted == pytest.approx([0, 0.6, 9 / 11, 1])


def test_average_risk_does_not_change_probability():
    assert fuse_pair(0.6, 0.1) == pytest.approx(0.6, abs=1e-3)


@given(probabilities, probabilities)
def test_fusion_moves_toward_risk_by_up_or_down_weight(image, risk):
    gap = shift_prior(np.array(risk), 0.1, 0.6) - image
    assert fuse_pair(image, risk) == pytest.approx(
        image + (0.5 if gap > 0 else 0.2) * gap, abs=1e-4
    )


@given(probabilities, probabilities, st.floats(0.01, 0.99), probabilities)
def test_risk_never_clears_malignant_image_or_changes_label_without_review(
    image, risk, threshold, down
):
    label, reasons = classify_case(image, risk, threshold, up=1, down=down)
    if image >= threshold:
        assert label == "malignant"
        assert reasons == ([RISK_LOWERS] if fuse_pair(image, risk, 1, down) < threshold else [])
    else:
        assert reasons == ([RISK_RAISES] if label == "malignant" else [])


@pytest.mark.parametrize(
    ("image", "risk", "expected"),
    [
        (0.55, 0.001, ("malignant", [RISK_LOWERS])),
        (0.95, 0.001, ("malignant", [])),
        (0.4, 0.5, ("malignant", [RISK_RAISES])),
        (0.05, 0.1, ("benign", [])),
        (0.4, None, ("benign", [])),
        (None, 0.2, ("benign", [NO_IMAGE])),
        (None, 0.7, ("malignant", [NO_IMAGE])),
    ],
)
def test_labels_and_review_reasons(image, risk, expected):
    assert classify_case(image, risk) == expected


@given(probabilities)
def test_single_modality_is_unchanged(value):
    assert fuse_pair(value, None) == value == fuse_pair(None, value)


def test_nan_from_network_is_not_replaced_by_risk():
    assert np.isnan(fuse_pair(np.nan, 0.2))


def test_down_may_not_exceed_up():
    with pytest.raises(ValueError, match="up >= down"):
        fuse_pair(0.5, 0.5, up=0.2, down=0.5)
