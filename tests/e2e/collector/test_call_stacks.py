"""--call-stacks: chains must equal single-stepping, and those of live recordings must match the disassembly."""

import bisect
import json
import re
import struct
import subprocess
from typing import NamedTuple

import pytest

from pprof.pprof_tools import run_go
from support import perf_data_builder
from support.live_targets import requires_x86_64, start_target
from support.paths import PROGRAMS
from support.service import wait_until

# The oracle has one thread, and deadlocks if it traces the thread that TSan starts in a forked child.
pytestmark = requires_x86_64

STATUS_SKIPPED = 77
FRAME_POINTERS = "-fno-omit-frame-pointer"
ALL_SHAPES = ("longjmp", "coroutine", "library", "realigned", "deep", "calls", "exception")
STACK_KINDS = ("ip_samples", "walks", "undone_walks")
# The functions that each function of call_shapes.cpp can reach through tail calls.
TAIL_CALLEES = {"dispatch_in_tail": {"call_in_tail", "finish_tail_calls"}, "call_in_tail": {"finish_tail_calls"}}
COND, UNCOND, IND, CALL, IND_CALL, RET = range(1, 7)  # PERF_BR_*
BRANCH_TYPE_SHIFT = 20
MIN_SAMPLE_COUNT = 20


class Sample(NamedTuple):
    ip: int
    chain: tuple[int, ...]  # without PERF_CONTEXT_USER
    branches: list[tuple[int, int, int]]  # source, target and type; newest first


def read_samples(path):
    samples = []
    for record_type, body in perf_data_builder.split_records(path.read_bytes()):
        if record_type != perf_data_builder.SAMPLE:
            continue
        ip, _, _, _, count, *words = struct.unpack(f"<{len(body) // 8}Q", body)
        assert not count or words[0] == perf_data_builder.CONTEXT_USER
        entries = words[count + 3:]  # after the raw data and the number of branches
        samples.append(Sample(ip, tuple(words[1:count]),
                              [(source, target, flags >> BRANCH_TYPE_SHIFT & 15)
                               for source, target, flags in zip(entries[::3], entries[1::3], entries[2::3])]))
    assert len(samples) >= MIN_SAMPLE_COUNT
    return samples


class Disassembly:
    """The functions and branches of a program that is not position-independent."""

    def __init__(self, program):
        listing = subprocess.check_output(["objdump", "-dC", "--no-show-raw-insn", program], text=True)
        self.functions = [(int(start, 16), name.split("(")[0])
                          for start, name in re.findall(r"^(\w+) <(.+)>:$", listing, re.M)]
        instructions = [(int(address, 16), mnemonic, operand) for address, mnemonic, operand
                        in re.findall(r"^ *(\w+):\t(?:bnd |notrack )?(\S+) *(\S*)", listing, re.M)]
        self.end = instructions[-1][0]
        self.branch_types = {address: self.get_branch_type(mnemonic, operand.startswith("*"))
                             for address, mnemonic, operand in instructions}
        # By return address: the name of the called function, or None for an indirect call.
        self.callees = {following[0]: None if operand.startswith("*") else self.get_function(int(operand, 16))
                        for (_, mnemonic, operand), following in zip(instructions, instructions[1:])
                        if mnemonic == "call"}

    @staticmethod
    def get_branch_type(mnemonic, is_indirect):
        return {"ret": RET, "call": IND_CALL if is_indirect else CALL,
                "jmp": IND if is_indirect else UNCOND}.get(mnemonic, COND)

    def get_function(self, address):
        """Returns the name of the function at `address`, or None if that is in another binary."""
        index = bisect.bisect(self.functions, (address + 1, ""))
        return self.functions[index - 1][1] if index and address <= self.end else None

    def check_sample(self, sample):
        """Asserts that no caller in the chain is skipped or false, and returns the names of its functions."""
        if sample.chain:
            assert sample.chain[0] == (sample.branches[0][1] if sample.branches else sample.ip)
        names = [self.get_function(address - bool(index)) for index, address in enumerate(sample.chain)]
        for callee, caller, return_address in zip(names, names[1:], sample.chain[1:]):
            if caller and (called := self.callees[return_address]) and callee and "@plt" not in called:
                assert callee in {called, *TAIL_CALLEES.get(called, ())}, names
        assert all(self.branch_types.get(source, kind) == kind for source, _, kind in sample.branches)
        return names


@pytest.fixture(scope="module")
def programs(compile_program):
    """call_shapes.cpp with and without frame pointers, by flag."""
    return {flag: compile_program("collector/call_shapes.cpp", flag, "-no-pie", "-Wl,-z,now", "-l:libstdc++.a",
                                  "-static-libgcc")
            for flag in (FRAME_POINTERS, "-fomit-frame-pointer")}


@pytest.fixture
def run_oracle(bm, native_execution):
    """run_oracle(program, sample_count, gap, *shapes) asserts that no stack is wrong, and returns the counts."""
    path = bm.path.parent / "tests/stack_oracle"
    if not path.exists():
        pytest.skip(f"{path} is not built; configure with -DBM_TESTS=ON")

    def compare_stacks(program, sample_count, gap, *shapes):
        result = subprocess.run([path, str(sample_count), str(gap), program, "0", *shapes], capture_output=True,
                                text=True, timeout=280, check=False)
        if result.returncode == STATUS_SKIPPED:
            pytest.skip(result.stderr)
        assert result.stdout, result.stderr
        results = json.loads(result.stdout)
        assert not results["differences"], json.dumps(results["differences"][:5], indent=1)
        bm.check_result(result)
        return results
    return compare_stacks


@pytest.fixture
def record_stacks(bm, sampling_privileges, output_path, tmp_path):
    """record_stacks(*command, source=, prefix=) records to output_path, and returns the samples."""
    def run_record(*command, source="walk", prefix=()):
        raw_path = tmp_path / "raw.data"
        result = bm("record", "--call-stacks", "--source", source, "-F", 2000, "-o", output_path, "--raw", raw_path,
                    "--", *command, prefix=prefix)
        assert ("ptrace" in result.stderr) == bool(prefix)
        return read_samples(raw_path)
    return run_record


def test_stacks_with_frame_pointers_equal_single_stepping(run_oracle, programs):
    results = run_oracle(programs[FRAME_POINTERS], 1500, 10, "calls", "longjmp")
    assert all(results["samples"][name] >= 20 for name in ("in_prologue", "at_return", "after_tail_call"))
    assert results["samples"]["in_signal_handler"]
    for kind in STACK_KINDS:
        assert results[kind]["shorter_in_program"] == 0
        assert results[kind]["equal"] >= 0.8 * results[kind]["total"]


@pytest.mark.parametrize("flag", [FRAME_POINTERS, "-fomit-frame-pointer"])
def test_stacks_are_never_wrong(run_oracle, programs, flag):
    results = run_oracle(programs[flag], 2000, 25, *ALL_SHAPES)
    assert results["samples"]["nonlocal_jumps"] >= 2 and results["walks"]["empty"]
    assert all(results[kind]["equal"] >= 100 for kind in STACK_KINDS), results


@pytest.mark.parametrize("source", ["walk", "ip", "ptrace"])
@pytest.mark.threaded
def test_live_stacks_are_whole(bm, record_stacks, request, programs, output_path, source):
    """The shell's exec replaces the mappings, and the process exits before its last samples are unwound."""
    program = programs[FRAME_POINTERS]
    options = ({"prefix": (request.getfixturevalue("seccomp_launcher"), "sampling")} if source == "ptrace"
               else {"source": source})
    samples = record_stacks("sh", "-c", 'exec "$0" 200000 calls', program, **options)
    disassembly = Disassembly(program)
    stacks = [disassembly.check_sample(sample) for sample in samples]
    own_stacks = [names for names in stacks if {"mix_leaf", "recurse"} & set(names) and "handle_signal" not in names]
    assert len(own_stacks) >= MIN_SAMPLE_COUNT
    assert {tuple(names[names.index("run_calls"):]) for names in own_stacks} == {
        ("run_calls", "main", None, None, "_start")}
    assert bm.get_report(output_path)["call_stacks"] == sum(map(bool, stacks))


@pytest.mark.threaded
def test_live_stacks_without_frame_pointers_skip_no_caller(record_stacks, programs):
    program = programs["-fomit-frame-pointer"]
    disassembly = Disassembly(program)
    stacks = [disassembly.check_sample(sample) for sample in record_stacks(program, 60000, "calls", "library")]
    assert sum("main" in names for names in stacks) >= MIN_SAMPLE_COUNT / 2
    assert any(names[-1:] == ["run_calls"] for names in stacks)  # from a sample below use_large_frame


@pytest.mark.threaded
def test_walks_from_captured_registers_have_stacks(record_stacks, compile_program):
    program = compile_program("collector/vector_state.c", "-lm", "-no-pie", FRAME_POINTERS)
    disassembly = Disassembly(program)
    samples = [sample for sample in record_stacks(program, "invariant", 400) if disassembly.get_function(sample.ip)]
    assert sum(len(sample.branches) == 128 for sample in samples) >= MIN_SAMPLE_COUNT
    # The exceptions are in start-up code and lazy binding.
    assert sum(disassembly.check_sample(sample)[-1:] == ["_start"] for sample in samples) >= len(samples) - 3


@pytest.mark.threaded
def test_go_stacks_are_whole(record_stacks, tmp_path):
    program, stripped = tmp_path / "program", tmp_path / "stripped"
    run_go("build", "-o", program, PROGRAMS / "collector/call_shapes.go")
    subprocess.run(["strip", "-o", stripped, program], check=True)
    symbols = subprocess.check_output(["nm", "-S", program], text=True)
    ranges = {name: range(int(start, 16), int(start, 16) + int(size, 16))
              for start, size, name in re.findall(r"^(\w+) (\w+) T (main\.\w+|runtime\.main)$", symbols, re.M)}
    stacks = [" ".join(next((name for name in ranges if address in ranges[name]), "other") for address in sample.chain)
              for sample in record_stacks(stripped, 400)]
    own_stacks = [stack for stack in stacks if "main.recurse" in stack or "main.mixLeaf" in stack]
    assert len(own_stacks) >= MIN_SAMPLE_COUNT
    # A walk that grows the stack ends in the runtime.
    assert all(re.fullmatch(r"(other )*(main.mixLeaf )?(main.recurse )+main.main runtime.main", stack)
               for stack in own_stacks), own_stacks


@pytest.mark.threaded
def test_server_keeps_stacks_across_restart(bm, service, target_program):
    def count_samples():
        # The command fails until the first commit.
        report = json.loads(bm("report", "--json", service.store, status=None).stdout or "{}")
        return report.get("samples", 0), report.get("call_stacks", 0)

    with start_target(target_program, "busy", "ready", "wait") as target:
        collector = service.start_collector("--call-stacks", "--source", "ip", "-F", 500, "-p", target.pid)
        for _ in range(2):
            server, previous_count = service.start_server("--window", "1s"), count_samples()[0]
            wait_until(lambda: count_samples()[0] > previous_count)
            server.stop()
        collector.stop()
    service.drain_rings()
    sample_count, stack_count = count_samples()
    assert stack_count == sample_count


def test_replay_rejects_option(bm, tmp_path):
    result = bm("collect", "--ring", tmp_path, "--replay", "perf.data", "--call-stacks", status=2)
    assert "--replay takes no target, -d, --source, --call-stacks" in result.stderr
