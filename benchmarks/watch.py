"""Running a command as a user does, and measuring it from outside. Memory figures need Linux."""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass
class Cost:
    seconds: float = 0
    memory: float = 0  # MB of the command's own process at the peak, without mapped files
    worker: float = 0  # the same for the largest of its children
    files: int = 0  # open at once in its own process
    output: str = ""


def watch(command: str, folder: Path, *, before: str = "true", may_fail: bool = False) -> Cost:
    """`before` is a shell command, such as a `ulimit`."""
    cost, began = Cost(), time.perf_counter()
    words = ["sh", "-c", f'{before} && exec "$0" -m "$@"', sys.executable, *command.split()]
    with tempfile.TemporaryFile("w+") as log:
        process, children, looks = psutil.Popen(words, cwd=folder, stdout=log, stderr=log), [], 0
        while True:
            with suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                status = process.wait(0.05)
                break
            with suppress(psutil.Error):
                children, looks = children if looks % 20 else process.children(), looks + 1
                cost.memory, cost.files = max(cost.memory, _private(process)), max(cost.files, process.num_fds())
                cost.worker = max([cost.worker, *map(_private, children)])
        cost.seconds = time.perf_counter() - began
        log.seek(0)
        cost.output = log.read()
    if status and not may_fail:
        sys.exit(f"`{command}` failed:\n{cost.output}")
    return cost


def _private(process: psutil.Process) -> float:
    memory = process.memory_info()
    return (memory.rss - memory.shared) / 1e6
