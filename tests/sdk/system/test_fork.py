"""Models in a child process after `os.fork`."""

import subprocess
import sys

import numpy as np
import pytest

from support.bundles import LARGE_BUNDLE_IMAGES, write_large_bundle

SCRIPT_PREFIX = """
import os, signal, sys, threading, warnings, numpy as np, bcsdk
warnings.simplefilter("ignore", DeprecationWarning)

def run_in_child(function):
    if not (process_id := os.fork()):
        signal.alarm(30)
        function()
        sys.exit()  # also destroys the inherited sessions
    assert os.waitpid(process_id, 0)[1] == 0
"""


def run_script(script, directory):
    argv = [sys.executable, "-c", SCRIPT_PREFIX + script]
    completed = subprocess.run(argv, cwd=directory, capture_output=True, text=True, timeout=200)
    assert completed.returncode == 0, completed.stderr
    return completed.stdout


@pytest.mark.parametrize(
    ("engine", "max_memory_mb"), [("openvino", None), ("onnxruntime", None), ("onnxruntime", 500)]
)
def test_child_predicts_and_loads_while_parent_threads_predict(tmp_path, engine, max_memory_mb):
    write_large_bundle(tmp_path / "model")
    np.save(tmp_path / "image.npy", LARGE_BUNDLE_IMAGES[0])
    script = f"""
def load_model():
    return bcsdk.load("model", engine={engine!r}, threads=2, max_memory_mb={max_memory_mb})

model, image = load_model(), np.load("image.npy")
row_model, row = bcsdk.load("wdbc", engine={engine!r}), [1.0] * 30
expected = model.predict(image).probability

def predict_continuously(model, case):
    while not is_done:
        model.predict(case)

def check_results():
    results = [model.predict(image), *model.predict_many([image] * 5), load_model().predict(image)]
    assert all(abs(result.probability - expected) < 1e-4 for result in results)
    assert row_model.predict(row).label

is_done = False
for arguments in (model, image), (model, image), (row_model, row):
    threading.Thread(target=predict_continuously, args=arguments).start()
try:
    for _ in range(3):
        run_in_child(check_results)
finally:
    is_done = True
"""
    run_script(script, tmp_path)


def test_child_raises_if_parent_prediction_exceeds_fork_timeout(tmp_path):
    script = """
from bcsdk.system import fork
fork.FORK_TIMEOUT_SECONDS = 0.01
model = bcsdk.load("wdbc", engine="openvino")
thread = threading.Thread(target=fork.fork_guard.__enter__)
thread.start()
thread.join()

def print_error():
    try:
        model.predict([1.0] * 30)
    except bcsdk.UsageError as error:
        print(error)

run_in_child(print_error)
assert model.predict([1.0] * 30).label
"""
    assert "forked during another thread's prediction" in run_script(script, tmp_path)
