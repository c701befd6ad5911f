import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.bundles import write_self_test_bundle


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-x86_64"
)
def test_self_test_passes_without_avx(tmp_path):
    bundle_paths = "wdbc", write_self_test_bundle(tmp_path / "color.bcsdk")
    commands = "".join(f"inspect {path} --check\n" for path in bundle_paths)
    # If OPENBLAS_CORETYPE is set for the host, NumPy's OpenBLAS uses the host's instructions.
    emulator = ["qemu-x86_64", "-cpu", "Nehalem", "-U", "OPENBLAS_CORETYPE"]
    command = [*emulator, sys.executable, Path(__file__).with_name("run_commands.py")]
    assert subprocess.check_output(command, input=commands, text=True).count("(cpu, baseline)") == 2
