"""Writes single-stepped executions with call stacks, and runs LLVM's tools on sample profiles."""

import functools
import re
from pathlib import Path

from support import perf_data_builder as pd
from support.elf_builder import read_binary
from support.sample_recordings import PID
from support.single_step import run_command
from support.source_profiles import read_profile

PROBE_FLAG = "-fpseudo-probe-for-profiling"
UNIQUE_FLAG = "-funique-internal-linkage-names"
FS_FLAGS = ("-mllvm", "-enable-fs-discriminator")
STACK_EVENT = pd.Event(pd.IP | pd.TID | pd.TIME | pd.CALLCHAIN | pd.BRANCH_STACK)
BRANCH_STACK_DEPTH = 32

read_file = functools.cache(lambda path: Path(path).read_bytes())


def find_mapping(execution, address):
    return next(mapping for mapping in execution.maps if 0 <= address - mapping[0] < mapping[1])


def get_branch_type(execution, source):
    """Returns CALL, RETURN or JUMP for the x86-64 branch at the runtime address `source`."""
    start, _, offset, path = find_mapping(execution, source)
    code = read_file(path)[source - start + offset:][:8].lstrip(bytes([0xf2, 0xf3, 0x3e, *range(0x40, 0x50)]))
    if code[0] == 0xe8 or (code[0] == 0xff and code[1] >> 3 & 7 == 2):
        return pd.CALL
    return pd.RETURN if code[0] in (0xc2, 0xc3) else pd.JUMP


def get_accepted_leaves(program):
    """Returns the addresses at which llvm-profgen accepts a call stack: all but prologues, epilogues and the PLT."""
    addresses = set()
    for function in run_command("llvm-objdump-22", "-d", "-j.text", "--no-show-raw-insn", program).split(">:\n"):
        instructions = re.findall(r"^ +(\w+):\s+(\w+)", function, re.M)
        addresses |= {int(address, 16) for (address, name), (_, next_name) in zip(instructions[2:], instructions[3:])
                      if "retq" not in (name, next_name)}
    return addresses


def get_stack_samples(execution):
    """Returns (call chain, branches) samples, newest first, that llvm-profgen accepts."""
    branches = [(source, target, get_branch_type(execution, source)) for source, target, _ in execution.branches]
    frames, stacks = [], []  # A frame is a list that gets its return address when it returns.
    for _, target, branch_type in branches:
        if branch_type == pd.CALL:
            frames.append([])
        elif branch_type == pd.RETURN and frames:
            frames.pop().append(target)
        stacks.append(frames[::-1])
    leaves, binary, samples = get_accepted_leaves(execution.program), read_binary(execution.program), []
    for end in range(BRANCH_STACK_DEPTH, len(branches), 3):
        leaf, stack = branches[end - 1][1], stacks[end - 1]
        start, _, offset, path = find_mapping(execution, leaf)
        if path == str(execution.program) and binary.get_address(leaf - start + offset) in leaves and all(stack):
            samples.append(([leaf, *(frame[0] for frame in stack)], branches[end - BRANCH_STACK_DEPTH:end][::-1]))
    return samples


@functools.cache
def write_stack_recordings(execution):
    """Writes the same samples with call stacks as a perf.data and as llvm-profgen's text, and returns both paths."""
    records = [STACK_EVENT.encode_mmap(PID, 1, *mapping) for mapping in execution.maps]
    lines = [f"PERF_RECORD_MMAP2 1/1: [{start:#x}({length:#x}) @ {offset:#x} 00:00 0 0]: r-xp {path}"
             for start, length, offset, path in execution.maps]
    for time, (chain, branches) in enumerate(get_stack_samples(execution), 2):
        records.append(STACK_EVENT.encode_sample(PID, time, chain[0], branches, call_chain=[pd.CONTEXT_USER, *chain]))
        lines += [f"\t{address:16x}" for address in chain]
        lines.append("".join(f" {source:#x}/{target:#x}/P/-/-/0 " for source, target, _ in branches))
    recording, script = execution.program.with_name("contexts.data"), execution.program.with_name("contexts.txt")
    recording.write_bytes(pd.encode_recording([STACK_EVENT], records))
    script.write_text("\n".join(lines) + "\n")
    return recording, script


def run_profgen(program, *flags):
    """Returns the text output of llvm-profgen."""
    output = program.with_name("profgen.txt")
    run_command("llvm-profgen-22", f"--binary={program}", "--use-offset=0", "--format=text", *flags, "-o", output)
    return output.read_text()


def export_text(bm, recording, program, *flags):
    return bm.export_profile("llvm", recording, "-b", program, *flags).decode()


def read_nonzero_counts(text):
    """Returns the entries of read_profile() that are not 0, without top-level attributes, which clang ignores."""
    return {key: count for key, count in read_profile(text).items() if count and key[1:] != ("!Attributes",)}
