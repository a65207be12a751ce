"""Measures how well the profile of one release, optimized by BOLT, optimizes the next release.

Compares `convert --target` with a fresh profile and with BOLT's stale profile matching. By default, the releases are
the workload's compiler with LLVM 14 and with LLVM 15.
"""

import argparse
import hashlib
import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from race import measure_speedups, parse_round_count
from ratios import Ratio
from results import MEGABYTE, Target
from timing import BenchmarkError, Command, Timing, make_command_job, measure_interleaved, measure_once

ROOT = Path(__file__).resolve().parents[2]
BOLT_OPTIONS = ["-reorder-blocks=ext-tsp", "-reorder-functions=cdsort", "-split-functions", "-split-all-cold",
                "-split-eh", "-enable-bat"]
COMPILER_ROUNDS = "1"  # the ROUNDS argument of compiler.c
MAPPING_RUN_COUNT = 3


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tests/bench/run mapping", description=__doc__)
    add = parser.add_argument
    add("--branchmill", type=Path, default=ROOT / "build/branchmill", metavar="PROGRAM")
    add("--workload", type=Path, default=ROOT / "build-workload", metavar="DIR",
        help="cache directory for the workload, the recordings and BOLT's outputs (default: build-workload)")
    add("--releases", type=Path, nargs=2, metavar=("OLD", "NEW"),
        help="two builds of another program, linked with --emit-relocs")
    add("--training-runs", type=int, default=20, metavar="N", help="runs in each recording (default: 20)")
    add("--rounds", type=parse_round_count, default=10, metavar="N", help="timed rounds (default: 10)")
    add("--ignore-output", action="store_true", help="do not require the same standard output from all builds")
    add("--json", type=Path, metavar="FILE", help="also write the results as JSON")
    add("program_arguments", nargs="*", metavar="ARGUMENT", help="after --, the arguments of OLD and NEW")
    arguments = parser.parse_args()
    if arguments.training_runs < 1:
        parser.error("--training-runs must be at least 1")
    if arguments.program_arguments and not arguments.releases:
        parser.error("ARGUMENT needs --releases")
    return arguments


@dataclass
class Pipeline:
    """Records and optimizes programs. Its outputs are in `directory`, and those that exist are reused."""

    branchmill: Path
    directory: Path
    program_arguments: Command
    training_run_count: int

    def create_file(self, name: str, command: Command, suffix: Command = ()) -> Path:
        """Unless the file `name` exists, creates it with `command -o FILE suffix`. Standard output goes to NAME.log."""
        path, partial_path = self.directory / name, self.directory / f"partial.{name}"
        if not path.exists():
            print(f"mapping: creating {path}", file=sys.stderr)
            make_command_job([*command, "-o", partial_path, *suffix], self.directory / f"{name}.log")(())
            partial_path.rename(path)
        return path

    def record_program(self, name: str, program: Path) -> Path:
        loop = f'for _ in $(seq {self.training_run_count}); do "$@"; done'
        return self.create_file(f"{name}.bmprof", [self.branchmill, "record", "--source", "walk"],
                                ["--", "sh", "-ec", loop, "sh", program, *self.program_arguments])

    def run_bolt(self, name: str, program: Path, profile: Path, *options: str) -> Path:
        return self.create_file(f"{name}.bolt", ["llvm-bolt-22", program, "-data", profile, *BOLT_OPTIONS, *options])

    def optimize_with_fresh_profile(self, name: str, program: Path) -> Path:
        command: Command = [self.branchmill, "convert", self.record_program(name, program), "-b", program]
        return self.run_bolt(name, program, self.create_file(f"{name}.fdata", [*command, "-f", "bolt-fdata"]))

    def optimize_with_mapping(self, recording: Path, profiled: Path, target: Path) -> tuple[Path, Timing]:
        """Returns the optimized `target`, which is never reused, and the timing of `convert --target`."""
        profile = self.directory / "mapped.fdata"
        job = make_command_job([self.branchmill, "convert", recording, "-b", profiled, "--target", target,
                                "-f", "bolt-fdata", "-o", profile])
        timing = measure_interleaved({"convert": job}, MAPPING_RUN_COUNT)["convert"]
        (self.directory / "mapped.bolt").unlink(missing_ok=True)
        return self.run_bolt("mapped", target, profile), timing

    def optimize_with_stale_matching(self, recording: Path, profiled: Path, target: Path) -> tuple[Path, Timing]:
        """Returns the optimized `target` and the timing of perf2bolt, which reads pre-aggregated counts."""
        counts = self.create_file("stale.preagg", [self.branchmill, "convert", recording, "-b", profiled,
                                                   "-f", "bolt-preagg"])
        profile = self.directory / "stale.yaml"
        timing = measure_once(make_command_job(["perf2bolt-22", profiled, "--pa", "-p", counts,
                                                "--profile-format=yaml", "-o", profile]))
        return self.run_bolt("stale", target, profile, "-infer-stale-profile"), timing


def create_pipeline(arguments: argparse.Namespace) -> tuple[Pipeline, Path, Path]:
    """Returns the pipeline and the old and new releases. Each set of inputs has its own cache directory."""
    workload, program_arguments = arguments.workload.resolve(), arguments.program_arguments
    if arguments.releases:
        old, new = (path.resolve() for path in arguments.releases)
    else:
        subprocess.run([Path(__file__).with_name("workload"), workload, "15"], check=True)
        old, new = workload / "compiler", workload / "compiler-15"
        program_arguments = [COMPILER_ROUNDS, *sorted(map(str, workload.glob("bc/*.bc")))]
    digest = hashlib.sha256(repr((program_arguments, arguments.training_runs, BOLT_OPTIONS)).encode())
    for release in (old, new):
        digest.update(release.read_bytes())
    directory = workload / f"mapping-{digest.hexdigest()[:12]}"
    directory.mkdir(parents=True, exist_ok=True)
    return Pipeline(arguments.branchmill.resolve(), directory, program_arguments, arguments.training_runs), old, new


def compute_gain_percent(speedup: Ratio, fresh: Ratio) -> float | None:
    """Returns the gain of `speedup` as a percentage of that of `fresh`, or None if `fresh` has no significant gain."""
    return 100 * (speedup.mean - 1) / (fresh.mean - 1) if fresh.low > 1 else None


def compute_targets(gain_percent: float | None, mapping: Timing, perf2bolt: Timing) -> list[Target]:
    return [*([] if gain_percent is None else [Target("percent of the fresh gain", gain_percent, 82, True)]),
            Target("convert --target, s", mapping.median, 2),
            Target("convert --target, peak MB", mapping.peak_bytes / MEGABYTE, 500),
            Target("convert --target over perf2bolt", perf2bolt.median / mapping.median, 10, True)]


def main() -> None:
    arguments = parse_arguments()
    pipeline, old, new = create_pipeline(arguments)
    deployed = pipeline.optimize_with_fresh_profile("old", old)
    recording = pipeline.record_program("deployed", deployed)
    builds = {"fresh": pipeline.optimize_with_fresh_profile("fresh", new)}
    builds["stale"], perf2bolt = pipeline.optimize_with_stale_matching(recording, deployed, new)
    builds["mapped"], mapping = pipeline.optimize_with_mapping(recording, deployed, new)
    control, ratios = measure_speedups(arguments.rounds, new, list(builds.values()), pipeline.program_arguments,
                                       not arguments.ignore_output)
    speedups = {"control": control, **dict(zip(builds, ratios))}
    gains = {name: compute_gain_percent(speedup, speedups["fresh"]) for name, speedup in speedups.items()}
    targets = compute_targets(gains["mapped"], mapping, perf2bolt)
    for name, gain in gains.items():
        print(f"{name:8}{speedups[name]}" + ("" if gain is None else f"{gain:6.0f}% of the fresh gain"))
    if gains["fresh"] is None:
        print("note   the fresh profile gives no significant gain, so the share of it is undefined")
    print(f"perf2bolt: {perf2bolt.median:.2f} s, {perf2bolt.peak_bytes / MEGABYTE:,.0f} MB", *targets, sep="\n")
    if arguments.json:
        document = {"speedups": {name: speedup._asdict() | {"gain_percent": gains[name]}
                                 for name, speedup in speedups.items()},
                    "targets": [target.to_json() for target in targets]}
        arguments.json.write_text(json.dumps(document, indent=2) + "\n")


if __name__ == "__main__":
    try:
        main()
    except (BenchmarkError, OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"mapping: {error}")
