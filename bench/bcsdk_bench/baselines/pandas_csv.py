"""A script that scores a CSV file with pandas and ONNX Runtime.

Arguments: GRAPH THREADS INPUT OUTPUT CLASS CLASS. The first column of INPUT is the id, and the
others are the graph's input columns, in order.
"""

import collections
import sys

import numpy as np
import pandas as pd

from bcsdk_bench.baselines.engines import load_onnxruntime_network

_CHUNK_ROW_COUNT = 50_000  # as fast as reading the complete table, with far less memory


def main(graph_path: str, threads: str, input_path: str, output_path: str, *classes: str) -> None:
    """Write a label and a probability for each row of `input_path`."""
    run_network = load_onnxruntime_network(graph_path, int(threads), 1)
    dtypes = collections.defaultdict(lambda: "float32", id="int64")
    with open(output_path, "w") as file:
        for rows in pd.read_csv(input_path, index_col=0, dtype=dtypes, chunksize=_CHUNK_ROW_COUNT):
            probabilities = run_network(rows.to_numpy())[0][:, 1]
            labels = np.array(classes)[(probabilities >= 0.5).astype(int)]
            results = pd.DataFrame({"label": labels, "probability": probabilities}, rows.index)
            results.to_csv(file, header=not file.tell())


if __name__ == "__main__":
    main(*sys.argv[1:])
