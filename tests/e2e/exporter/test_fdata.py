"""Validates the fdata format with LLVM's perf2bolt and three versions of llvm-bolt as oracles."""

import os
import random
import re
import shutil
import struct
from pathlib import Path

import pytest

from support import perf_data_builder as pd
from support import spe_builder
from bolt_tools import LLD, compile_twice, run_llvm_bolt, trace_for_bolt
from support.elf_builder import read_binary
from support.paths import PROGRAMS
from support.sample_recordings import EVENT, OTHER_BIAS, PID
from support.single_step import run_command

SOURCE = PROGRAMS / "tangled.cpp"
BUILDS = {
    "gcc": ["g++", "-pie", "-fPIE", "-Wl,-q"],
    "gcc, fixed address, branch tracking": ["g++", "-no-pie", "-fno-PIE", "-fcf-protection", "-Wl,-q,-z,ibtplt"],
    "gcc without local symbols": ["g++", "-Wl,-x", "-fno-reorder-blocks-and-partition"],
    "clang": ["clang++-22", LLD, "-Wl,-q"],
    "aarch64": ["clang++-22", LLD, "--target=aarch64-linux-gnu", "-no-pie", "-Wl,-q"],
}


@pytest.fixture(scope="module")
def get_execution(require_tool, stepper, tmp_path_factory):
    """get_execution(build) returns the cached Execution of SOURCE compiled with BUILDS[build]."""
    executions = {}

    def build_and_trace(build):
        if build in executions:
            return executions[build]
        program = tmp_path_factory.mktemp("tangled") / "tangled"
        compile_twice(require_tool, SOURCE, program, *BUILDS[build])
        executions[build] = trace_for_bolt(require_tool, stepper, program)
        return executions[build]
    return build_and_trace


def export_fdata_lines(bm, binary, *inputs):
    return sorted(bm.export_profile("bolt-fdata", "-b", binary, *inputs).decode().splitlines())


def get_symbol_addresses(binary):
    return {name: int(address, 16) for address, name in re.findall(r"^(\w+) \w (.+)$", run_command("nm", binary), re.M)}


@pytest.mark.parametrize("build", [build for build in BUILDS if build != "gcc without local symbols"])
def test_branch_lines_match_perf2bolt(bm, run_perf2bolt, get_execution, build):
    execution = get_execution(build)
    expected = run_perf2bolt(22, execution.program, execution.stacks)
    assert export_fdata_lines(bm, execution.program, execution.stacks) == expected
    names = {name for line in expected for name in re.findall(r"(?:^| )1 ((?:\\ |\S)+) \w+", line)}
    assert {"first_door", "bare_label", "strtoul@PLT"} <= names
    if build == "gcc":
        assert {"_ZL5localj/1", "_ZL5localj/2", "main.cold/1", r"a\ space/1", "__BOLT_PSEUDO_.plt"} <= names


def test_functions_without_symbols_are_found_in_eh_frame(bm, require_tool, run_perf2bolt, get_execution, tmp_path):
    execution = get_execution("gcc without local symbols")
    expected = run_perf2bolt(22, execution.program, execution.stacks)
    bm("convert", execution.stacks, "-b", execution.program, "-f", "bolt-fdata", "-o", tmp_path / "actual.fdata")
    # Without relocations, BOLT does not follow the computed goto.
    assert set(expected) <= set((tmp_path / "actual.fdata").read_text().splitlines())
    assert any("__BOLT_FDE_FUNCat" in line for line in expected)
    assert run_llvm_bolt(require_tool, 22, execution.program,
                         tmp_path / "actual.fdata") == run_llvm_bolt(require_tool, 22, execution.program,
                                                                     tmp_path / "llvm.fdata")


@pytest.mark.parametrize("binary_kind", ["program", "library"])
def test_executable_and_shared_object_match_perf2bolt(bm, run_perf2bolt, stepped_execution, binary_kind):
    binary = getattr(stepped_execution, binary_kind)
    expected = run_perf2bolt(22, binary, stepped_execution.stacks)
    assert len(expected) >= 5 and export_fdata_lines(bm, binary, stepped_execution.stacks) == expected


def test_hardware_recording_matches_perf2bolt(bm, run_perf2bolt, recordings, reference_binaries):
    binary = reference_binaries / "propeller_sample_1.bin"
    recording = recordings / "autofdo/propeller_sample_1.perfdata1"
    expected = run_perf2bolt(22, binary, recording)
    assert len(expected) >= 5 and export_fdata_lines(bm, binary, recording) == expected


@pytest.mark.parametrize("version", [16, 19, 22])
@pytest.mark.parametrize("build", ["gcc", "aarch64"])
def test_bolt_uses_branches_and_samples(bm, require_tool, get_execution, tmp_path, build, version):
    execution = get_execution(build)
    for recording in (execution.stacks, execution.ips):
        bm("convert", recording, "-b", execution.program, "-f", "bolt-fdata", "-o", tmp_path / "actual.fdata")
        profiled, stale = run_llvm_bolt(require_tool, version, execution.program, tmp_path / "actual.fdata")
        assert profiled >= 8 and stale == 0


def test_ip_sample_lines_match_perf2bolt(bm, run_perf2bolt, get_execution):
    execution = get_execution("gcc")
    *expected, _ = run_perf2bolt(22, execution.program, execution.ips, "-ba")
    assert len(expected) >= 20 and export_fdata_lines(bm, execution.program, execution.ips) == [*expected,
                                                                                                "no_lbr cycles"]


def test_preagg_input_gives_identical_fdata(bm, get_execution, tmp_path):
    execution = get_execution("gcc")
    bm("convert", execution.stacks, "-b", execution.program, "-f", "bolt-preagg", "-o", tmp_path / "preagg")
    assert export_fdata_lines(bm, execution.program, tmp_path / "preagg") == export_fdata_lines(bm, execution.program,
                                                                                                execution.stacks)


@pytest.mark.threaded
def test_output_is_independent_of_thread_count(bm, get_execution):
    execution = get_execution("gcc")
    assert len({bm.export_profile("bolt-fdata", "-b", execution.program, execution.stacks, "-j", j)
                for j in (1, 2, 7)}) == 1


def test_spe_gives_taken_and_not_taken_counts(bm, require_tool, get_execution, write_perf_data, tmp_path):
    program = get_execution("aarch64").program
    start = get_symbol_addresses(program)["_ZL7cascadej"]
    listing = run_command(require_tool("llvm-objdump-22"), "-d", "--disassemble-symbols=_ZL7cascadej", program)
    source, target = (int(word, 16) for word in re.search(r"(\w+):.*\tb\.\w+\t(\w+)", listing).groups())
    taken = spe_builder.Operation(source, target, conditional=True, tid=PID)
    not_taken = spe_builder.Operation(source, source + 4, conditional=True, not_taken=True, mispredicted=True, tid=PID)
    path = write_perf_data([spe_builder.encode_auxtrace_info(),
                            spe_builder.EVENT.encode_mmap(PID, 1, *get_execution("aarch64").maps[0]),
                            spe_builder.encode_trace(*[taken] * 3, *[not_taken] * 2, tid=PID)], [spe_builder.EVENT])
    line = f"1 _ZL7cascadej/1 {source - start:x} 1 _ZL7cascadej/1"
    assert set(export_fdata_lines(bm, program, path)) >= {f"{line} {target - start:x} 0 3",
                                                          f"{line} {source + 4 - start:x} 2 2"}
    bm("perf2bolt", program, "--spe", "-p", path, "-o", tmp_path / "spe.fdata")
    assert run_llvm_bolt(require_tool, 22, program, tmp_path / "spe.fdata") == (1, 0)


def test_memory_events_resolve_to_data_symbols(bm, require_tool, get_execution, write_perf_data, tmp_path):
    execution = get_execution("gcc, fixed address, branch tracking")
    program, symbol_addresses = execution.program, get_symbol_addresses(execution.program)
    base_sample_type = pd.IP | pd.TID | pd.TIME | pd.IDENTIFIER
    branches, loads = pd.Event(base_sample_type | pd.BRANCH_STACK), pd.Event(base_sample_type | pd.ADDR | pd.DATA_SRC,
                                                                             id=2, type=4, config=9)
    steps, header = symbol_addresses["_ZZL9interpretPKhE5steps"], 0x400010
    stack = [branch for branch in execution.branches if branch[1] == symbol_addresses["main"] or branch[1]
             == symbol_addresses["first_door"]][:1]
    records = [loads.encode_name_update("cpu/mem-loads/P"),
               *(branches.encode_mmap(PID, 1, *mapping) for mapping in execution.maps),
               branches.encode_mmap(PID, 1, header & ~0xfff, 0x1000, 0, str(program)),
               branches.encode_mmap(PID, 1, steps & ~0xfff, 0x1000, (steps & ~0xfff) - 0x400000, str(program)),
               branches.encode_sample(PID, 5, stack[0][1], stack)]
    records += [loads.encode_sample(PID, 9, symbol_addresses["first_door"], address=address)
                for address in (steps + 8, steps + 8, header, OTHER_BIAS)]
    bm("convert", write_perf_data(records, [branches, loads]), "-b", program, "-f", "bolt-fdata", "-o",
       tmp_path / "out")
    assert (tmp_path / "out").read_text().splitlines()[1:] == [f"4 first_door 0 3 [unknown] {header:x} 1",
                                                               "4 first_door 0 4 _ZZL9interpretPKhE5steps/1 8 2"]
    assert run_llvm_bolt(require_tool, 22, program, tmp_path / "out")[1] == 0


def test_statistics_match_perf2bolt(bm, require_tool, get_execution):
    execution = get_execution("gcc")
    arguments = [execution.program, "-p", execution.stacks, "-o", os.devnull]
    expected, actual = run_command(require_tool("/usr/lib/llvm-22/bin/perf2bolt"), *arguments), bm("perf2bolt",
                                                                                                   *arguments).stderr
    for pattern in (r"ignored samples: .*", r"traces mismatching .*", r"out of range traces .*", r"wrote \d+ objects"):
        assert re.search(pattern, expected)[0] in actual
    assert re.search(r"optimize better with [\d.]+x more samples", actual)


@pytest.mark.parametrize("kind", ["stacks", "ips"])
def test_mismatched_code_is_rejected(bm, get_execution, tmp_path, kind):
    # Shift the code by 3 bytes, and keep the symbols and segments unchanged.
    execution, other = get_execution("gcc"), tmp_path / "tangled"
    image, text = bytearray(execution.program.read_bytes()), read_binary(execution.program).text[0]
    start = text.offset + get_symbol_addresses(execution.program)["main"] - text.address
    image[start:text.offset + text.size] = image[start + 3:text.offset + text.size + 3]
    other.write_bytes(image)
    (tmp_path / "out").write_text("previous contents")
    result = bm("convert", getattr(execution, kind), "-b", other, "-f", "bolt-fdata", "-o", tmp_path / "out", status=1)
    assert re.search(r"tangled: wrong binary: \d+% of the \w+ do not match", result.stderr)
    assert (tmp_path / "out").read_text() == "previous contents"


def test_outlier_branches_do_not_invalidate_function_profiles(bm, require_tool, get_execution, write_perf_data,
                                                              tmp_path):
    execution, rng = get_execution("gcc"), random.Random(1)
    start, size, *_ = next(mapping for mapping in execution.maps if mapping[3] == str(execution.program))
    outliers = [EVENT.encode_sample(PID, 9, start, [(source, source + rng.randrange(-40, 40)), (start, source - 30)])
                for source in (start + rng.randrange(64, size - 64) for _ in range(150))]
    outlier_recording = write_perf_data([*(EVENT.encode_mmap(PID, 1, *mapping) for mapping in execution.maps),
                                         *outliers])
    result = bm("convert", execution.stacks, outlier_recording, "-b", execution.program, "-f", "bolt-fdata", "-o",
                tmp_path / "out")
    assert re.search(r"branches mismatching disassembled function contents: [1-9]", result.stderr)
    assert run_llvm_bolt(require_tool, 22, execution.program, tmp_path / "out")[1] == 0


def test_stripped_binary_is_rejected(bm, stepped_execution, tmp_path):
    run_command("strip", stepped_execution.program, "-o", tmp_path / "stepped")
    result = bm("convert", stepped_execution.stacks, "-b", tmp_path / "stepped", "-f", "bolt-fdata", "-o", "-",
                status=1)
    assert "specify the unstripped binary" in result.stderr


def test_random_binary_corruption_does_not_crash(bm, get_execution, tmp_path):
    execution, rng = get_execution("gcc"), random.Random(2)
    success_count = 0
    for _ in range(40):
        image = bytearray(execution.program.read_bytes())
        for _ in range(rng.choice((20, 400))):
            struct.pack_into("B", image, rng.randrange(0x400, len(image)), rng.choice((0, 255, rng.randrange(256))))
        (tmp_path / "tangled").write_bytes(image)
        result = bm("convert", execution.stacks, "-b", tmp_path / "tangled", "-f", "bolt-fdata", "-o", os.devnull,
                    status=None)
        assert result.returncode == 0 or (result.returncode == 1 and str(tmp_path) in result.stderr), result.stderr
        success_count += result.returncode == 0
    assert success_count >= 5, "too few corrupt binaries reached the instruction decoder"


class TestPerf2boltCommand:
    @pytest.fixture
    def run_compatibility_command(self, bm, stepped_execution, tmp_path):
        """Runs a symlink named perf2bolt. Returns the sorted output lines, or stderr if `status` is nonzero."""
        (tmp_path / "perf2bolt").symlink_to(bm.path)

        def run_symlink(*flags, binary=stepped_execution.program, status=0):
            result = type(bm)(tmp_path / "perf2bolt")(*flags, binary, "-o", "-", status=status)
            return result.stderr if status else sorted(result.stdout.splitlines())
        return run_symlink

    @pytest.mark.parametrize("flags", [[], ["--pid", PID], [f"-pid={PID}"], ["--max-samples=40"], ["-max-samples", 7],
                                       ["--time-aggr", "--ignore-build-id"], ["-ba=false"]], ids=str)
    def test_flags_match_llvm_semantics(self, run_compatibility_command, run_perf2bolt, stepped_execution, flags):
        assert run_compatibility_command("-p", stepped_execution.stacks,
                                         *flags) == run_perf2bolt(22, stepped_execution.program,
                                                                  stepped_execution.stacks, *flags)

    @pytest.mark.parametrize("flag", ["-ba", "-nl", "--basic-events"])
    def test_basic_events_flag_exports_ip_samples(self, bm, run_compatibility_command, stepped_execution, flag):
        assert run_compatibility_command(f"--perfdata={stepped_execution.stacks}",
                                         flag) == export_fdata_lines(bm, stepped_execution.program,
                                                                     stepped_execution.ips)

    def test_pa_flag_reads_preagg_input(self, bm, run_compatibility_command, stepped_execution, tmp_path):
        bm("convert", stepped_execution.stacks, "-b", stepped_execution.program, "-f", "bolt-preagg", "-o",
           tmp_path / "preagg")
        expected = run_compatibility_command("-p", stepped_execution.stacks)
        assert run_compatibility_command("--pa", f"-p={tmp_path / 'preagg'}") == expected

    def test_build_id_mismatch_requires_ignore_build_id(self, bm, run_compatibility_command, stepped_execution,
                                                        tmp_path):
        binary = read_binary(stepped_execution.program)
        profile, other = tmp_path / "in.bmprof", Path(shutil.copy(stepped_execution.program, tmp_path))
        text, mapping = binary.text[0], next(m
                                             for m in stepped_execution.maps if m[3] == str(stepped_execution.program))
        bias = mapping[0] - text.address
        profile.write_bytes(pd.encode_recording([EVENT],
                                                [EVENT.encode_mmap(PID, 1, *mapping, build_id=b"\1" * 20),
                                                 EVENT.encode_sample(PID, 2,
                                                                     bias + get_symbol_addresses(other)["main"])]))
        assert "build ID" in run_compatibility_command("-p", profile, binary=other, status=1)
        assert run_compatibility_command("-p", profile, "--ignore-build-id", binary=other) == ["1 main 0 1",
                                                                                               "no_lbr cycles"]

    @pytest.mark.parametrize("flag", ["-w", "--itrace=i100us", "--profile-format=yaml"])
    def test_unsupported_flag_is_named_in_usage_error(self, run_compatibility_command, stepped_execution, flag):
        assert f"'{flag}'" in run_compatibility_command("-p", stepped_execution.stacks, flag, status=2)
