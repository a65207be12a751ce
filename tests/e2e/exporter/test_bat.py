"""Validates profiles of BOLT's output, and the YAML format, with perf2bolt and llvm-bolt as oracles."""

import functools
import re
import struct
from collections import Counter

import pytest
import yaml

from bolt_tools import LLD, compile_twice, run_llvm_bolt, trace_for_bolt
from support import doc_examples
from support.paths import PROGRAMS, ROOT
from support.single_step import run_command

pytestmark = pytest.mark.slow

BUILDS = {
    "c": [PROGRAMS / "rewritten.c", "gcc", "-fno-ipa-icf", "-Wl,-q"],
    "c, next release": [PROGRAMS / "rewritten.c", "gcc", "-fno-ipa-icf", "-Wl,-q", "-DNEXT"],
    "c without relocations": [PROGRAMS / "rewritten.c", "gcc", "-fno-ipa-icf"],
    "c++": [PROGRAMS / "tangled.cpp", "clang++-22", LLD, "-Wl,-q"],
    "aarch64": [PROGRAMS / "rewritten.c", "clang-22", LLD, "--target=aarch64-linux-gnu", "-no-pie", "-Wl,-q"],
}
# BOLT 19 cannot move a computed goto.
BOLT_FLAGS = ["-enable-bat", "-reorder-blocks=ext-tsp", "-split-functions", "-split-all-cold", "-split-eh", "-icf=1",
              "-skip-funcs=.*interpret.*"]
ORACLE_CASES = [("c", 19), ("c", 22), ("c++", 22), ("aarch64", 22)]


@pytest.fixture(scope="module")
def get_original(require_tool, stepper, tmp_path_factory):
    """get_original(build) returns the cached Execution of BUILDS[build], without its rare code."""
    @functools.cache
    def build_and_trace(build):
        source, *command = BUILDS[build]
        program = tmp_path_factory.mktemp("original") / "app"
        compile_twice(require_tool, source, program, *command)
        return trace_for_bolt(require_tool, stepper, program)
    return build_and_trace


@pytest.fixture(scope="module")
def executions():
    return {}


@pytest.fixture
def get_optimized(bm, require_tool, stepper, get_original, executions, tmp_path_factory):
    """get_optimized(build, version, *flags) returns the cached Execution of BOLT's output, with its rare code."""
    def optimize_and_trace(*key):
        if key not in executions:
            build, version, *flags = key
            original, program = get_original(build), tmp_path_factory.mktemp("optimized") / "app"
            profile = program.with_suffix(".fdata")
            bm("convert", original.stacks, "-b", original.program, "-o", profile)
            run_llvm_bolt(require_tool, version, original.program, profile, *BOLT_FLAGS, *flags, output=program)
            # BOLT splits mapping symbols too, and perf2bolt then fails on them.
            program.write_bytes(program.read_bytes().replace(b"$x.cold.0\0", b"_x_cold_0\0"))
            executions[key] = trace_for_bolt(require_tool, stepper, program, RARE="1")
        return executions[key]
    return optimize_and_trace


def convert_execution(bm, execution, path, recording="stacks"):
    """Writes the profile of `execution` to `path`, whose extension selects the format. Returns standard error."""
    return bm("convert", getattr(execution, recording), "-b", execution.program, "-o", path).stderr


def read_fdata(path):
    """Returns the counts by (source name, source offset, target name, target offset)."""
    counts = Counter()
    location = r"\d ((?:\\.|\S)+) (\w+)"
    for *edge, count in re.findall(rf"^{location} {location} \d+ (\d+)$", path.read_text(), re.M):
        counts[tuple(edge)] += int(count)
    return counts


def read_yaml(path):
    """Returns {name: (hash, block count, entry count)} and the counts of edges, for the functions with a hash."""
    functions = yaml.load(path.read_text(), yaml.CSafeLoader)["functions"]
    names = {function["fid"]: function["name"] for function in functions if function["nblocks"]}
    headers, counts = {}, Counter()
    for function in functions:
        headers[function["name"]] = (function["hash"], function["nblocks"], function["exec"])
        for block in function.get("blocks", []):
            key = (function["name"], block["bid"], block["hash"])
            for successor in block.get("succ", []):
                counts[*key, successor["bid"]] += successor["cnt"]
            for call in block.get("calls", []):
                # YAML 1.1 reads the key "off" as a Boolean.
                counts[*key, call[False], names.get(call["fid"]), call.get("disc", 0)] += call["cnt"]
    return headers, counts


@pytest.mark.parametrize("build, version", ORACLE_CASES)
def test_fdata_and_yaml_match_perf2bolt(bm, run_perf2bolt, get_optimized, tmp_path, build, version):
    execution = get_optimized(build, version, "-lite=0")
    for extension in ("preagg", "fdata", "yaml"):
        convert_execution(bm, execution, tmp_path / f"actual.{extension}")
    run_perf2bolt(22, execution.program, tmp_path / "actual.preagg", "--pa", "-w", tmp_path / "llvm.yaml")
    expected = read_fdata(tmp_path / "llvm.fdata")
    assert len(expected) >= 30 and read_fdata(tmp_path / "actual.fdata") == expected
    assert (tmp_path / "actual.fdata").read_text().startswith("boltedcollection\n")

    headers, counts = read_yaml(tmp_path / "actual.yaml")
    expected_headers, expected_counts = read_yaml(tmp_path / "llvm.yaml")
    names = {name for name, (function_hash, *_) in headers.items() if function_hash}
    assert len(names) >= 6 and all(headers[name] == expected_headers[name] for name in names)
    assert ({key: count for key, count in counts.items() if key[0] in names}
            == {key: count for key, count in expected_counts.items() if key[0] in names})


@pytest.mark.parametrize("build, version, flags", [
    *((*case, ["-lite=0"]) for case in ORACLE_CASES), ("c", 19, ["-lite=0", "-hot-functions-at-end"]),
    ("c without relocations", 22, ["-lite=0"])])
def test_bolt_applies_profile_to_original(bm, require_tool, get_original, get_optimized, tmp_path, build, version,
                                          flags):
    execution = get_optimized(build, version, *flags)
    for name in ("actual.fdata", "actual.yaml"):
        convert_execution(bm, execution, tmp_path / name)
        # On AArch64, BOLT removes a nop before the tail call in _start, and the note does not record the call.
        profiled, stale = run_llvm_bolt(require_tool, version, get_original(build).program, tmp_path / name,
                                        "-skip-funcs=_start")
        assert profiled >= 7 and stale == 0
    assert not re.search(r"\.(cold|icf|org)\.0", (tmp_path / "actual.fdata").read_text())


def test_block_counts_equal_those_of_the_original(bm, require_tool, stepper, get_original, get_optimized, tmp_path):
    """The oracle is the same execution of the original. Pre-aggregated text counts each branch once."""
    def count_successors(execution, name):
        branches = [branch[:2] for branch in execution.branches]
        start, _, offset, _ = next(mapping for mapping in execution.maps if mapping[3] == str(execution.program))
        lines = []
        for (source, target), (end, _) in zip(branches, branches[1:]):
            lines.append("T " + " ".join(f"{address - start + offset if 0 <= address - start < 1 << 24 else 0:x}"
                                         for address in (source, target, end)) + " 1\n")
        (tmp_path / f"{name}.preagg").write_text("".join(lines))
        bm("convert", tmp_path / f"{name}.preagg", "-b", execution.program, "-o", tmp_path / f"{name}.yaml")
        return {key[1::2]: count for key, count in read_yaml(tmp_path / f"{name}.yaml")[1].items()
                if key[0] == "run_step" and len(key) == 4}

    (tmp_path / "app").write_bytes(get_original("c").program.read_bytes())
    (tmp_path / "app").chmod(0o755)
    expected = count_successors(trace_for_bolt(require_tool, stepper, tmp_path / "app", RARE="1"), "original")
    assert len(expected) >= 8 and count_successors(get_optimized("c", 22, "-lite=0"), "optimized") == expected


def test_reordered_local_functions_keep_their_ordinals(bm, require_tool, get_original, get_optimized, tmp_path):
    (tmp_path / "order").write_text("update_local/2\nupdate_local/1\n")
    execution = get_optimized("c", 22, "-reorder-functions=user", f"-function-order={tmp_path / 'order'}",
                              "-force-patch")
    symbols = run_command("readelf", "-sW", execution.program)
    first, second = re.findall(r"(\w+) +\d+ FUNC .* update_local$", symbols, re.M)
    assert second < first
    bm("perf2bolt", execution.program, "-p", execution.stacks, "-o", tmp_path / "actual.fdata")
    edges = {(source, target) for source, _, target, _ in read_fdata(tmp_path / "actual.fdata")}
    assert {("run_step", "update_local/rewritten.c/1"), ("call_twin", "update_local/rewritten.c/2")} <= edges
    assert ("run_rarely", "run_rarely") in edges
    assert run_llvm_bolt(require_tool, 22, get_original("c").program, tmp_path / "actual.fdata")[1] == 0


def test_ip_samples_in_cold_fragments_count_for_their_function(bm, require_tool, get_original, get_optimized, tmp_path):
    execution = get_optimized("c", 22, "-lite=0")
    for name in ("actual.fdata", "actual.yaml"):
        convert_execution(bm, execution, tmp_path / name, "ips")
        profiled, stale = run_llvm_bolt(require_tool, 22, get_original("c").program, tmp_path / name)
        assert profiled >= 4 and stale == 0
    header, marker, *lines = (tmp_path / "actual.fdata").read_text().splitlines()
    assert (header, marker) == ("no_lbr cycles", "boltedcollection") and ".cold" not in "".join(lines)
    functions = yaml.safe_load((tmp_path / "actual.yaml").read_text())["functions"]
    assert (sum(block["events"] for function in functions for block in function.get("blocks", []))
            == sum(int(line.split()[-1]) for line in lines if "@PLT" not in line and "PSEUDO" not in line))


def test_yaml_is_inferred_for_next_release(bm, require_tool, get_original, get_optimized, tmp_path):
    assert "no hashes" not in convert_execution(bm, get_optimized("c", 22, "-lite=0"), tmp_path / "actual.yaml")
    program = get_original("c, next release").program
    assert run_llvm_bolt(require_tool, 22, program, tmp_path / "actual.yaml")[1] == 1
    output = run_command(require_tool("llvm-bolt-22"), program, "-data", tmp_path / "actual.yaml", "-o", "/dev/null",
                         "-infer-stale-profile")
    assert "inferred profile for 1 " in output
    assert int(re.search(r"an exact match for \S+ of basic blocks \((\d+) out", output)[1]) >= 3


@pytest.mark.parametrize("build, is_optimized", [("c", True), ("c++", False), ("aarch64", False)])
def test_yaml_without_hashes_needs_ignore_hash(bm, require_tool, get_original, get_optimized, tmp_path, build,
                                               is_optimized):
    execution = get_optimized(build, 22) if is_optimized else get_original(build)
    assert "-profile-ignore-hash" in convert_execution(bm, execution, tmp_path / "actual.yaml")
    command = [require_tool, 22, get_original(build).program, tmp_path / "actual.yaml"]
    profiled, stale = run_llvm_bolt(*command)
    assert stale >= 1 and run_llvm_bolt(*command, "-profile-ignore-hash") == (profiled, 0)


@pytest.mark.threaded
def test_yaml_is_independent_of_thread_count(bm, get_optimized):
    execution = get_optimized("c", 22, "-lite=0")
    assert len({bm.export_profile("bolt-yaml", "-b", execution.program, execution.stacks, "-j", j)
                for j in (1, 5)}) == 1


def test_note_of_bolt_16_is_rejected_except_for_preagg(bm, get_optimized, tmp_path):
    execution = get_optimized("c", 16)
    result = bm("convert", execution.stacks, "-b", execution.program, "-o", tmp_path / "actual.fdata", status=1)
    assert re.search(r"app: \.note\.bolt_bat .* BOLT 17 or older, at offset 20 .*llvm-bolt-16.* -enable-bat",
                     result.stderr)
    assert not (tmp_path / "actual.fdata").exists()
    assert bm.export_profile("bolt-preagg", "-b", execution.program, execution.stacks).startswith(b"B ")


def test_truncated_note_is_rejected_with_its_offset(bm, get_optimized, tmp_path):
    execution = get_optimized("c", 22, "-lite=0")
    image = bytearray(execution.program.read_bytes())
    struct.pack_into("<I", image, image.rindex(b"\1\0\0\0BOLT\0") - 4, 1)
    (tmp_path / "app").write_bytes(image)
    result = bm("convert", execution.stacks, "-b", tmp_path / "app", "-o", tmp_path / "actual.yaml", status=1)
    assert re.search(r"invalid table count \d+ before offset 21", result.stderr)


@pytest.mark.plain
def test_manual_recipes_run_two_rounds(bm, require_tool, tmp_path):
    run_command(require_tool("gcc"), "-O2", "-g", "-Wl,--emit-relocs,--build-id", ROOT / "scripts/demo.c",
                "-o", tmp_path / "app")
    (tmp_path / "next").symlink_to("app")
    (tmp_path / "perf.data").symlink_to("app.bmprof")
    result = doc_examples.run_commands(bm, "bolt.md", tmp_path, programs={
        "llvm-bolt": require_tool("llvm-bolt-22"), "perf2bolt": require_tool("/usr/lib/llvm-22/bin/perf2bolt")})
    assert "have invalid" not in result.stdout + result.stderr
    assert read_fdata(tmp_path / "second.fdata") == read_fdata(tmp_path / "llvm.fdata") != Counter()
    for name in ("app.opt", "app.opt2", "next.opt"):
        assert b".note.bolt_bat" in (tmp_path / name).read_bytes()
