"""A baseline's cold start: build the pipeline that a pickle describes, and predict its one case."""

import pickle
import sys
from pathlib import Path

from bcsdk_bench.baselines.pipeline import BaselinePipeline

spec, backend, case = pickle.loads(Path(sys.argv[1]).read_bytes())
print(BaselinePipeline(spec, backend).predict(case).tolist(), flush=True)
