#!/usr/bin/env -S python3 -B
"""Prints the CPU-time speedup of each BUILD over BASELINE, with its 95% confidence interval.

In each round, all builds run concurrently on one CPU, so changes in machine speed affect them equally. A second copy
of BASELINE is the control. The program must be CPU-bound, and should run for at least one second.
"""

import argparse
import os
import random
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from ratios import Ratio, compute_paired_ratio
from timing import BenchmarkError, Command, start_process

MIN_ROUND_COUNT = 4  # compute_paired_ratio() needs 3 degrees of freedom.


def parse_round_count(text: str) -> int:
    if not text.isdecimal() or int(text) < MIN_ROUND_COUNT:
        raise argparse.ArgumentTypeError(f"expected an integer of at least {MIN_ROUND_COUNT}, got {text!r}")
    return int(text)


def wait_for_cpu_seconds(process: subprocess.Popen[bytes]) -> float:
    """Waits for `process` and returns its user plus system time."""
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    return float(usage.ru_utime + usage.ru_stime)


def measure_round(builds: Sequence[Path], arguments: Command, compares_output: bool) -> list[float]:
    """Runs `builds` concurrently on one CPU and returns the CPU seconds of each."""
    cpu = max(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as directory:
        # Execution speed depends on a file's pages in the page cache, so each round runs new copies.
        copies = [Path(shutil.copy(build, Path(directory, str(index)))) for index, build in enumerate(builds)]
        with ExitStack() as stack:
            processes = {index: stack.enter_context(start_process([builds[index], *arguments],
                                                                  copies[index].with_suffix(".out"),
                                                                  executable=copies[index], cpu=cpu))
                         for index in random.sample(range(len(builds)), len(builds))}
            cpu_seconds = [wait_for_cpu_seconds(processes[index]) for index in range(len(builds))]
        outputs = [copy.with_suffix(".out").read_bytes() for copy in copies]
    for build, output in zip(builds, outputs):
        if compares_output and output != outputs[0]:
            raise BenchmarkError(f"the standard output of {build} differs from that of {builds[0]}; "
                                 "pass --ignore-output if it varies between runs")
    return cpu_seconds


def measure_speedups(round_count: int, baseline: Path, builds: Sequence[Path], arguments: Command,
                     compares_output: bool = True) -> tuple[Ratio, list[Ratio]]:
    """Returns the speedups over `baseline` of the control and of each of `builds`."""
    rounds = [measure_round([baseline, baseline, *builds], arguments, compares_output) for _ in range(round_count)]
    baseline_seconds, *other_seconds = zip(*rounds)
    control, *speedups = (compute_paired_ratio(baseline_seconds, seconds) for seconds in other_seconds)
    return control, speedups


def main() -> None:
    parser = argparse.ArgumentParser(prog="tests/bench/race.py", description=__doc__,
                                     usage="%(prog)s [--ignore-output] ROUNDS BASELINE BUILD... [-- ARGUMENT...]")
    parser.add_argument("--ignore-output", action="store_true",
                        help="do not require the same standard output from all builds")
    parser.add_argument("round_count", type=parse_round_count, metavar="ROUNDS", help=f"at least {MIN_ROUND_COUNT}")
    parser.add_argument("baseline", type=Path, metavar="BASELINE")
    parser.add_argument("builds", type=Path, nargs="+", metavar="BUILD")
    separator_index = [*sys.argv, "--"].index("--")
    options = parser.parse_args(sys.argv[1:separator_index])
    control, speedups = measure_speedups(options.round_count, options.baseline, options.builds,
                                         sys.argv[separator_index + 1:], not options.ignore_output)
    for name, speedup in zip(["control", *options.builds], [control, *speedups]):
        print(f"{name}: {speedup}")


if __name__ == "__main__":
    try:
        main()
    except (BenchmarkError, OSError) as error:
        sys.exit(f"race: {error}")
