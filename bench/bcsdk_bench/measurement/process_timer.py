"""A script that runs a command and prints four numbers: the seconds until its first line of output,
the seconds until its exit, its peak memory in bytes, and its exit status.

On Linux, the peak memory of a process starts at that of its parent. With this script as the parent,
the command does not inherit the benchmark's peak. It imports only modules that are built in or
that Python loads at start-up.
"""

import os
import sys
import time


def main(command: list[str]) -> None:
    """Run `command` and print its measurements."""
    read_descriptor, write_descriptor = os.pipe()
    start_time = time.perf_counter()
    redirect_stdout = os.POSIX_SPAWN_DUP2, write_descriptor, 1
    child_pid = os.posix_spawn(command[0], command, os.environ, file_actions=[redirect_stdout])
    os.close(write_descriptor)
    with open(read_descriptor, "rb") as output:
        output.readline()
        first_line_seconds = time.perf_counter() - start_time
        while output.read(1 << 16):
            pass
    _, wait_status, usage = os.wait4(child_pid, 0)
    print(
        first_line_seconds,
        time.perf_counter() - start_time,
        usage.ru_maxrss * 1024,
        os.waitstatus_to_exitcode(wait_status),
    )


if __name__ == "__main__":
    main(sys.argv[1:])
