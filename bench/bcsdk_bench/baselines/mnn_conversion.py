"""A script that converts an ONNX graph for MNN, and writes its output names, which MNN sorts.

It runs in a process of its own, because the converter prints to stdout, writes to the working
directory and may abort. It calls the extension module directly: in some earlier releases, the
Python wrapper of that module installs a package and reports each conversion to a remote service.
"""

import json
import os
import sys

import _tools
import onnx

onnx_path, mnn_path, names_path = sys.argv[1:]
_tools.mnnconvert(["mnnconvert", "-f", "ONNX", "--modelFile", onnx_path, "--MNNModel", mnn_path])
if not os.path.exists(mnn_path):  # the call reports no failure
    sys.exit(1)
with open(names_path, "w") as file:
    json.dump([output.name for output in onnx.load(onnx_path).graph.output], file)
