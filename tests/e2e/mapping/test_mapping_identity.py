"""Mapping a profile to the binary that ran, or to the same code at other addresses, changes no count."""

import csv
import random
import re

import pytest

from pprof.pprof_tools import Profile
from support import perf_data_builder as pd
from support import spe_builder
from support.export_readers import FORMATS
from support.sample_recordings import PID
from support.single_step import run_command
from traced_builds import AARCH64, BLOCK_MAP, CLANG, read_counts

TOOLCHAINS = {"pie": (*CLANG, "-fPIE", "-pie"), "no-pie": (*CLANG, "-fno-pie", "-no-pie"), "aarch64": AARCH64}
MEMORY_EVENT = pd.Event(pd.IP | pd.TID | pd.TIME | pd.ADDR)


def write_walks(build):
    rng, branches = random.Random(1), build.execution.branches
    walks = []
    for start in range(1, len(branches) - 33, 7):
        walked = [branch[:2] for branch in branches[start:start + rng.randrange(2, 32)]]
        walks.append(pd.Walk(branches[start - 1][1], walked, pd.UNKNOWN_CONDITION, walked[-1][1]))
    mappings = b"".join(pd.WALK_EVENT.encode_mmap(PID, 1, *mapping, build_id=bytes.fromhex(build.build_id))
                        for mapping in build.execution.maps if mapping[3] == str(build.program))
    path = build.program.with_name("walks.data")
    path.write_bytes(pd.encode_walks(mappings, walks, PID))
    return path


def write_spe_trace(build):
    branches = build.execution.branches
    operations = [spe_builder.Operation(source, target, previous[1], tid=PID, mispredicted=flags == pd.MISPREDICTED)
                  for previous, (source, target, flags) in zip(branches, branches[1:])]
    return build.write_recording("spe.data", spe_builder.EVENT, [
        spe_builder.encode_auxtrace_info(), pd.ROUND, spe_builder.encode_trace(*operations, tid=PID), pd.ROUND])


def write_memory_samples(build):
    return build.write_recording("memory.data", MEMORY_EVENT, [
        MEMORY_EVENT.encode_sample(PID, 9, target, address=0x1000 + 8 * (index % 5))
        for index, (_, target, _) in enumerate(build.execution.branches)])


RECORDING_WRITERS = {"stacks": lambda build: build.stacks, "ips": lambda build: build.ips, "walks": write_walks,
                     "spe": write_spe_trace, "memory": write_memory_samples}


@pytest.fixture(scope="module")
def compile_variant(builds):
    return lambda toolchain, *flags: builds.compile(*TOOLCHAINS[toolchain], *BLOCK_MAP, "-g", *flags)


@pytest.fixture(scope="module")
def compile_shifted(compile_variant, tmp_path_factory):
    """compile_shifted(toolchain) links the same objects with the functions in reverse order."""
    def link_in_reverse(toolchain):
        symbols = compile_variant(toolchain).symbols
        order = tmp_path_factory.getbasetemp() / f"{toolchain}.order"
        order.write_text("\n".join(sorted(symbols, key=lambda name: -symbols[name].start)))
        return compile_variant(toolchain, f"-Wl,--symbol-ordering-file={order},--no-warn-symbol-ordering")
    return link_in_reverse


def export_files(bm, directory, format_name, *arguments):
    directory.mkdir()
    bm("convert", *arguments, "-f", format_name, "-o", directory / "output",
       *(["--gcc", 16] if format_name == "gcov" else []))
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize("format_name", [*FORMATS, "propeller-layout", "profile"])
@pytest.mark.plain
def test_profiled_binary_as_target_changes_no_output(bm, old, format_name, tmp_path):
    assert (export_files(bm, tmp_path / "mapped", format_name, old.stacks, "--target", old.program)
            == export_files(bm, tmp_path / "direct", format_name, old.stacks, "-b", old.program))


@pytest.mark.plain
@pytest.mark.parametrize("toolchain, kind, format_name", [
    *((toolchain, "stacks", name) for toolchain in TOOLCHAINS for name in (*FORMATS, "propeller-layout")
      if name not in ("heatmap", "sections-csv")),
    *(("pie", "walks", name) for name in ("bolt-fdata", "propeller", "propeller-layout", "llvm", "gcov")),
    *(("aarch64", "spe", name) for name in ("bolt-fdata", "propeller", "propeller-layout", "llvm")),
    *(("pie", kind, name) for kind in ("ips", "memory") for name in ("bolt-fdata", "symbol-order", "llvm", "gcov"))])
def test_other_build_id_changes_no_output(bm, builds, compile_variant, toolchain, kind, format_name, tmp_path):
    old, new = compile_variant(toolchain), builds.create_empty()
    build_id = bytes.fromhex(old.build_id)
    new.program.write_bytes(old.program.read_bytes().replace(build_id, build_id[::-1]))
    recording = RECORDING_WRITERS[kind](old)

    def export_without_ids(name, *arguments):
        files = export_files(bm, tmp_path / name, format_name, recording, "-b", old.program, *arguments)
        if format_name == "pprof":
            return Profile(files["output"]).stacks
        return {name: re.sub(rb"(?m)^ *binary-(name|build-id):.*$", b"", data) for name, data in files.items()}
    assert export_without_ids("mapped", "--target", new.program) == export_without_ids("direct")


def test_other_addresses_keep_section_hotness(bm, compile_variant, compile_shifted):
    """The heatmap of branch stacks also counts the end of each stack, which a mapped profile does not have."""
    old, new = compile_variant("pie"), compile_shifted("pie")
    direct, mapped = ({row[0]: float(row[3]) for row in csv.reader(text.decode().splitlines()[1:])} for text in (
        bm.export_profile("sections-csv", old.stacks, "-b", old.program),
        bm.export_profile("sections-csv", old.stacks, "--target", new.program)))
    assert mapped == pytest.approx(direct, abs=0.01) and mapped[".text"] > 99


@pytest.mark.parametrize("toolchain, kind", [("pie", "stacks"), ("no-pie", "stacks"), ("aarch64", "stacks"),
                                             ("pie", "walks"), ("pie", "ips"), ("aarch64", "spe")])
def test_other_addresses_change_no_count(bm, compile_variant, compile_shifted, toolchain, kind):
    old, new = compile_variant(toolchain), compile_shifted(toolchain)
    recording = RECORDING_WRITERS[kind](old)
    assert old.find_symbol("run_round") != new.find_symbol("run_round") and old.build_id != new.build_id
    for format_name in ("bolt-fdata", "llvm"):
        direct = bm.export_profile(format_name, recording, "-b", old.program)
        mapped = bm.export_profile(format_name, recording, "-b", old.program, "--target", new.program)
        assert sorted(mapped.splitlines()) == sorted(direct.splitlines())


def test_mispredictions_of_conditional_branches_survive_edits(bm, old, edited, require_tool):
    def count_mispredictions(build, *arguments):
        counts = read_counts(bm, old.stacks, "-b", old.program, *arguments).mispredicted
        listing = run_command(require_tool("llvm-objdump-22"), "-d", "--no-show-raw-insn", build.program)
        sources = {int(address, 16) for address in re.findall(r"^ +(\w+):\s+j(?!mp)", listing, re.M)}
        return sum(count for (source, _), count in counts.items() if source in sources)
    expected_count = count_mispredictions(old)
    assert expected_count > 50
    assert count_mispredictions(edited, "--target", edited.program) == pytest.approx(expected_count, rel=0.1)


@pytest.mark.threaded
@pytest.mark.parametrize("format_name", ["profile", "bolt-fdata", "llvm"])
def test_output_does_not_depend_on_thread_count(bm, builds, old, edited, format_name):
    target = builds.compile(*CLANG, "-g", "-DRENAMED", "-fno-inline")
    outputs = {bm.export_profile(format_name, old.stacks, edited.stacks, "--target", target.program, "-j", thread_count)
               for thread_count in (1, 2, 7)}
    assert len(outputs) == 1 and outputs != {b""}
