"""One timed run of a slide pipeline. The argument is a pickle, which is replaced by the seconds.

The pickle holds a function that loads the model and returns the function to time.
"""

import pickle
import sys
import time
from pathlib import Path

path = Path(sys.argv[1])
run_pipeline = pickle.loads(path.read_bytes())()
start = time.perf_counter()
run_pipeline()
path.write_bytes(pickle.dumps(time.perf_counter() - start))
