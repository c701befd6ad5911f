"""Detects drift: a sequence of images of which most are outliers, as from another site."""

from collections.abc import Iterable, Sequence

import numpy as np

from bcsdk.bundle import Manifest
from bcsdk.reasons import ReasonCode, format_reason, get_reason_code
from bcsdk.runtime.results import ResultBatch, ResultMetadata
from bcsdk_kernels.stages import DriftWindow

_DRIFT_REASON = format_reason(ReasonCode.DRIFT)
_NO_IMAGE_REASON = format_reason(ReasonCode.NO_IMAGE)
OUTLIER_CODES = ReasonCode.FEATURE_OUTLIER, ReasonCode.STAIN_OUTLIER, ReasonCode.SIZE_OUTLIER


class DriftMonitor:
    """Adds a review reason to each image whose window has mostly outliers; see bcsdk/drift.h.

    It takes the results of one run, stream or spool in order, and is not thread-safe. Failed cases
    and cases without an image are not counted.
    """

    def __init__(self, manifest: Manifest, metadata: ResultMetadata) -> None:
        flags = manifest.get_decision(metadata.model["rule"]).flags
        self._flag_names = [
            name for name, reason in flags.items() if get_reason_code(reason) in OUTLIER_CODES
        ]
        self._outlier_reasons = {flags[name] for name in self._flag_names}
        self._window = DriftWindow()

    def update(self, results: ResultBatch) -> None:
        """Record the next batch, and add the reason to its cases in place."""
        if not self._flag_names:
            return
        indices: Iterable[int] = range(len(results))
        if (scores := results.flag_scores.get(self._flag_names[0])) is not None:
            indices = np.flatnonzero(~np.isnan(scores)).tolist()  # the cases with an image
        for index in indices:
            if index not in results.errors and self._record_case(results.reasons.get(index, ())):
                results.add_reason(index, _DRIFT_REASON)

    def _record_case(self, reasons: Sequence[str]) -> bool:
        """Add a case with `reasons` to the window, and return whether it needs the drift reason."""
        if _NO_IMAGE_REASON in reasons:
            return False
        return self._window.update(not self._outlier_reasons.isdisjoint(reasons))
