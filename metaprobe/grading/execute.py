"""Running a model's program against its tests, in a child process with limits. It is no defence against malice."""

import os
import secrets
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from metaprobe.errors import InputError

SECONDS, MEMORY, OUTPUT = 10, 2**30, 2**20

# The mark is written only after the last test, so a program that exits early with status 0 has not passed.
_CHILD = """
import os, resource, sys

def main(seconds, memory, output):
    for name, most in (("CPU", seconds), ("AS", memory), ("FSIZE", output), ("CORE", 0)):
        if name != "AS" or sys.platform != "darwin":
            resource.setrlimit(getattr(resource, "RLIMIT_" + name), (most, most))
    mark, _, program = sys.stdin.read().partition("\\n")
    path = os.path.abspath(mark)
    exec(compile(program, "program.py", "exec"), {"__name__": "program"})
    os.close(os.open(path, os.O_CREAT))

main(*map(int, sys.argv[1:]))
"""


def check_platform() -> None:
    if os.name != "posix":
        raise InputError("Code tasks need Linux or macOS, where a child process can be limited.")


def passes(program: str, seconds: int = SECONDS) -> bool:
    check_platform()
    mark = secrets.token_hex(8)
    command = [sys.executable, "-I", "-X", "utf8", "-c", _CHILD, *map(str, (seconds, MEMORY, OUTPUT))]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, tempfile.TemporaryFile() as output:
        # None of the user's variables, which may hold tokens; and one thread, as each takes address space.
        environment = {"HOME": folder, "TMPDIR": folder, "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
        with subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            cwd=folder,
            env=environment,
            start_new_session=True,
        ) as child:
            try:
                with suppress(subprocess.TimeoutExpired):
                    child.communicate(f"{mark}\n{program}".encode(errors="replace"), timeout=seconds)
            finally:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(child.pid, signal.SIGKILL)  # with whatever it started
        return Path(folder, mark).exists()
