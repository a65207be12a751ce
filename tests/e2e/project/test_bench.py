"""Runs the benchmark harness on a minimal workload, and checks that it detects mismatched counts."""

import json
import re
import shutil
import subprocess

import pytest

from support import perf_data_builder
from support.elf_builder import write_binary
from support.live_targets import requires_x86_64
from support.paths import ROOT
from support.sample_recordings import EVENT, generate_records
from support.service import COMMAND_TIMEOUT

SAMPLE_COUNT = 150


@pytest.fixture
def run_benchmark(bm, require_tool, tmp_path):
    """run_benchmark(*options, status=0) asserts the harness's exit status and returns its JSON result for input 1mb."""
    require_tool("time")
    records = generate_records([write_binary(tmp_path / "compiler")], SAMPLE_COUNT)
    (tmp_path / "small.data").write_bytes(perf_data_builder.encode_recording([EVENT], records))

    def run_harness(*options, status=0):
        output_path = tmp_path / "results.json"
        command = [ROOT / "tests/bench/run", "--branchmill", bm.path, "--workload", tmp_path, "--inputs", "1mb",
                   "--peer-inputs", "1mb", "--runs", "2", "--json", output_path, *options]
        bm.check_result(subprocess.run(command, capture_output=True, text=True, timeout=COMMAND_TIMEOUT), status)
        (result,) = json.loads(output_path.read_text())["inputs"]
        return result
    return run_harness


def test_all_variants_are_timed_and_counts_match(run_benchmark, require_tool, tmp_path):
    require_tool("perf")
    result = run_benchmark("--ring", tmp_path, "--threads", "2", "--peers", "perf-script", "copy=cp {input} {output}")
    assert (result["samples"], result["branch_entries"]) == (SAMPLE_COUNT, 32 * SAMPLE_COUNT)
    assert [row["name"] for row in result["programs"]] == [
        "cat", "propeller", "bolt-preagg", "profile", "-j2", "ring", "perf-script", "copy"]
    assert {row["name"]: row["agrees"] for row in result["agreements"]} == {
        "-j2": True, "ring": True, "perf-script": True}


def test_peer_count_mismatch_fails_benchmark(run_benchmark):
    result = run_benchmark("--no-ring", "--threads", "--peers", "perf-script=true", "autofdo=false", status=1)
    assert [(row["name"], row["agrees"]) for row in result["agreements"]] == [("perf-script", False)]
    assert "exited with 1" in result["notes"][0]


@requires_x86_64
def test_generated_input_preserves_deep_branch_stacks(bm, run_benchmark, target_program, tmp_path):
    recording, program = tmp_path / "small.data", shutil.copy(target_program, tmp_path / "compiler")
    bm("record", "--source", "walk", "-F", 1000, "--raw", recording, "--", program, "spin", "spin", cwd=tmp_path)
    result, report = run_benchmark("--no-ring", "--threads", "--peers"), bm.get_report(recording)
    assert report["walk_ends"]["full_depth"]
    assert result["branch_entries"] == report["branch_entries"]
    assert bm.get_edges(program, tmp_path / "1mb.data") == bm.get_edges(program, recording)


def run_race(directory, scripts, *arguments):
    """Writes `scripts`, which maps names to shell code, as executables, and runs race.py in `directory`."""
    for name, code in scripts.items():
        (directory / name).write_text(f"#!/bin/sh\n{code}\n")
        (directory / name).chmod(0o755)
    return subprocess.run([ROOT / "tests/bench/race.py", *arguments], cwd=directory, capture_output=True, text=True,
                          timeout=COMMAND_TIMEOUT)


def test_race_runs_builds_and_control_concurrently_on_one_cpu(tmp_path):
    """Each process waits until all three processes of its round have started."""
    code = """echo "%s $* $(grep Cpus_allowed_list /proc/self/status)" >>log
              target=$((($(wc -l <log) + 2) / 3 * 3))
              while [ "$(wc -l <log)" -lt $target ]; do sleep 0.01; done"""
    result = run_race(tmp_path, {name: code % name for name in ("old", "new")}, "4", "old", "new", "--", "-x", "--")
    assert re.fullmatch(r"control: (\S+ \(\S+ to \S+\))\nnew: \S+ \(\S+ to \S+\)\n", result.stdout), result.stderr
    runs = re.findall(r"^(\w+) -x -- Cpus_allowed_list:\s(\d+)$", (tmp_path / "log").read_text(), re.M)
    assert sorted(runs) == 4 * [("new", runs[0][1])] + 8 * [("old", runs[0][1])]


@pytest.mark.parametrize("code, arguments, expected_status, expected_message", [
    ("echo 2", ["4"], 1, "the standard output of new differs from that of old"),
    ("echo 2", ["--ignore-output", "4"], 0, ""),
    ("echo cause >&2; exit 3", ["4"], 1, "new exited with 3: cause"),
    ("echo 1", ["1"], 2, "at least 4"),
])
def test_race_validates_builds_and_arguments(tmp_path, code, arguments, expected_status, expected_message):
    result = run_race(tmp_path, {"old": "echo 1", "new": code}, *arguments, "old", "new")
    assert result.returncode == expected_status and expected_message in result.stderr


@pytest.mark.plain
@requires_x86_64
def test_mapping_benchmark_compares_four_builds(bm, require_tool, compile_program, tmp_path):
    bm.require_native()
    for tool in ("time", "llvm-bolt-22", "perf2bolt-22"):
        require_tool(tool)
    releases = [compile_program("pgo_target.c", "-Wl,--emit-relocs", level) for level in ("-O2", "-O3")]
    command = [ROOT / "tests/bench/run", "mapping", "--branchmill", bm.path, "--workload", tmp_path, "--releases",
               *releases, "--training-runs", "1", "--rounds", "4", "--json", tmp_path / "results.json", "--", "5000000"]
    bm.check_result(subprocess.run(command, capture_output=True, text=True, timeout=300))
    results = json.loads((tmp_path / "results.json").read_text())
    assert list(results["speedups"]) == ["control", "fresh", "stale", "mapped"]
    assert results["targets"][-1]["what"] == "convert --target over perf2bolt"
    for name in ("fresh", "stale", "mapped"):
        (log,) = tmp_path.glob(f"mapping-*/{name}.bolt.log")
        assert re.search(r"BOLT-INFO: [1-9]\d* out of \d+ functions .* non-empty execution profile", log.read_text())
