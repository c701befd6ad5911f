"""The reference baseline inside other servers, each of which runs in its own process."""

import pickle
from pathlib import Path

from bcsdk_bench.baselines.pipeline import BaselinePipeline
from bcsdk_bench.baselines.reference_backend import ReferenceBackend

SPEC_FILE_NAME = "pipeline.pickle"


def load_reference_pipeline() -> BaselinePipeline:
    """Build a single-threaded pipeline from the spec in the working directory."""
    return BaselinePipeline(pickle.loads(Path(SPEC_FILE_NAME).read_bytes()), ReferenceBackend(1))
