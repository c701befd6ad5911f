"""Runs the bcsdk commands on stdin, one per line, in this process.

A line NAME=VALUE sets an environment variable. A command that ends in & is a server, which runs in
a subprocess until the last command has finished.
"""

import os
import shlex
import subprocess
import sys

from bcsdk.cli.main import main

servers = []
try:
    for line in sys.stdin.read().strip().splitlines():
        argv = shlex.split(line)
        if "=" in argv[0]:
            os.environ.update([line.split("=")])
        elif argv[-1] == "&":
            command = [sys.executable, "-m", "bcsdk", *argv[:-1]]
            servers.append(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
            log_lines = []
            while "listening" not in (log_line := servers[-1].stderr.readline()):
                assert log_line, f"{line} exited: {log_lines}"
                log_lines.append(log_line)
        else:
            # `optimize` exits with status 1 if it finds no faster profile, which is not an error.
            assert main(argv) in ((0, 1) if argv[0] == "optimize" else (0,)), line
finally:
    for server in servers:
        server.terminate()
        server.communicate()
