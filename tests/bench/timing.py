"""Runs commands and measures their wall time and peak memory."""

import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

Command = Sequence[str | Path]
DEV_NULL = Path("/dev/null")


class BenchmarkError(Exception):
    """A measured command failed or produced incorrect output."""


@contextmanager
def start_process(command: Command, stdout: Path = DEV_NULL, executable: Path | None = None,
                  cpu: int | None = None) -> Iterator[subprocess.Popen[bytes]]:
    """Starts `command` and waits for it when the with block ends. Raises BenchmarkError on a nonzero exit status.

    If set, `executable` runs instead of command[0], and the process is pinned to `cpu`.
    """
    set_affinity = None if cpu is None else partial(os.sched_setaffinity, 0, {cpu})
    with stdout.open("wb") as stdout_file, tempfile.TemporaryFile() as stderr_file:
        with subprocess.Popen(command, executable=executable, preexec_fn=set_affinity, stdin=subprocess.DEVNULL,
                              stdout=stdout_file, stderr=stderr_file) as process:
            try:
                yield process
            except BaseException:
                process.kill()
                raise
        if process.returncode:
            stderr_file.seek(0)
            stderr_tail = " ".join(stderr_file.read().decode(errors="replace").splitlines()[-3:])
            raise BenchmarkError(f"{' '.join(map(str, command))} exited with {process.returncode}: {stderr_tail}")


# Runs the work once. The argument is a prefix for the command whose peak memory is measured.
Job = Callable[[Command], None]


def make_command_job(command: Command, stdout: Path = DEV_NULL) -> Job:
    def run_job(prefix: Command) -> None:
        with start_process([*prefix, *command], stdout):
            pass
    return run_job


@dataclass
class Timing:
    seconds: list[float]
    peak_bytes: int

    @property
    def best(self) -> float:
        return min(self.seconds)

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


def _measure_seconds(job: Job, prefix: Command = ()) -> float:
    start = time.perf_counter()
    job(prefix)
    return time.perf_counter() - start


def measure_once(job: Job) -> Timing:
    """Runs `job` once under GNU time. A child's peak RSS starts at its parent's RSS, and Python's is too large."""
    with tempfile.NamedTemporaryFile("r") as peak:
        seconds = _measure_seconds(job, ["time", "--format=%M", f"--output={peak.name}"])
        return Timing([seconds], 1024 * int(peak.read()))


def measure_interleaved(jobs: Mapping[str, Job], run_count: int) -> dict[str, Timing]:
    """Measures peak memory in an untimed warm-up round, then alternates the jobs to distribute drift evenly."""
    timings = {name: Timing([], measure_once(job).peak_bytes) for name, job in jobs.items()}
    for _ in range(run_count):
        for name, job in jobs.items():
            timings[name].seconds.append(_measure_seconds(job))
    return timings
