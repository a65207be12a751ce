"""Parses pprof profiles, computes the expected stacks of a traced execution, and runs Go's tools."""

import gzip
import json
import os
import platform
import re
import shutil
import struct
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

import pytest

from support import perf_data_builder as pd
from support.elf_builder import read_binary
from support.export_readers import parse_message_fields
from support.paths import PROGRAMS
from support.sample_recordings import EVENT, PID
from support.single_step import run_command, trace_program

GO_SOURCE_DIRECTORY = PROGRAMS / "shapes"
STACK_EVENT = pd.Event(pd.IP | pd.TID | pd.TIME | pd.CALLCHAIN)
# With the same CGO_ENABLED as scripts/setup, `go tool pprof` is in the build cache.
GO_ENVIRONMENT = {"CGO_ENABLED": "0", "GOFLAGS": "-buildvcs=false", "GOPROXY": "off", "GOTOOLCHAIN": "local"}


class Frame(NamedTuple):
    name: str
    file: str = ""
    line: int = 0
    start_line: int = 0


EXTERNAL_FRAME = Frame("[other binary]")


def find_go():
    """Returns the path of go in the cache directory of scripts/setup or on PATH, or skips the test."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return (shutil.which("go", path=cache / "branchmill/go/bin") or shutil.which("go")
            or pytest.skip("Go is not installed; `scripts/setup test` needs micromamba"))


def run_go(*args, variables=None, **options):
    """Runs go with the additional environment `variables`, and returns its stdout."""
    return run_command(find_go(), *args, env=os.environ | GO_ENVIRONMENT | (variables or {}), **options)


def _disable_preemption(unstripped, stripped):
    """Makes runtime.retake() return at once. It would preempt a single-stepped goroutine every 10 ms."""
    if platform.machine() != "x86_64":
        pytest.skip("the single-stepper decodes only x86-64")
    address = int(re.search(r"(\w+) [Tt] runtime\.retake\n", run_command("nm", unstripped))[1], 16)
    for program in (unstripped, stripped):
        (text,), image = read_binary(program).text, bytearray(program.read_bytes())
        struct.pack_into("3s", image, address - text.address + text.offset, b"\x31\xc0\xc3")  # xor %eax, %eax; ret
        program.write_bytes(image)


def trace_go_program(stepper, directory, linker_flags=""):
    """Returns the Execution of a stripped Go program.

    Its attribute `unstripped` is a binary with the same code, and `all_branches` a recording of 25 samples, each with
    the whole trace.
    """
    for name, flags in (("unstripped", ""), ("app", "-s -w")):
        run_go("build", "-o", directory / name, f"-ldflags=-X=main.mode=trace {linker_flags} {flags}",
               cwd=GO_SOURCE_DIRECTORY, variables={"CGO_ENABLED": "1", "CC": "cc"})
    _disable_preemption(directory / "unstripped", directory / "app")
    execution = trace_program(stepper, directory / "app")
    execution.unstripped, execution.all_branches = directory / "unstripped", directory / "all.data"
    records = [EVENT.encode_mmap(PID, 1, *mapping) for mapping in execution.maps]
    records += [EVENT.encode_sample(PID, 2, execution.branches[-1][1], execution.branches[::-1])] * 25
    execution.all_branches.write_bytes(pd.encode_recording([EVENT], records))
    return execution


def _parse_message(data):
    fields = defaultdict(list)
    for number, value in parse_message_fields(data):
        fields[number].append(value)
    return fields


def _parse_scalars(data):
    return defaultdict(int, parse_message_fields(data))


def _parse_packed(data):
    return [sum((byte & 0x7f) << 7 * index for index, byte in enumerate(varint))
            for varint in re.findall(rb"[\x80-\xff]*[\x00-\x7f]", data)]


def _index_by_id(messages):
    """Asserts that the IDs are consecutive from 1, as Parca requires."""
    items = dict(enumerate(messages, 1))
    assert all(_parse_scalars(message)[1] == expected_id for expected_id, message in items.items())
    return items


class Profile:
    """A pprof profile. `stacks[TYPE]` counts the tuples of Frame, innermost first, that have a value of that type."""

    def __init__(self, data):
        fields = _parse_message(gzip.decompress(data))
        self.strings = strings = [text.decode() for text in fields[6]]
        assert strings[0] == ""
        self.types = [strings[_parse_scalars(message)[1]] for message in fields[1]]
        self.default_type = strings[fields[14][0]]
        (mapping,) = map(_parse_scalars, _index_by_id(fields[3]).values())
        self.binary_path, self.build_id = strings[mapping[5]], strings[mapping[6]]
        functions = {key: _parse_scalars(message) for key, message in _index_by_id(fields[5]).items()}
        self.display_names = {strings[function[3]]: strings[function[2]] for function in functions.values()}

        def make_frame(line):
            function = functions[line[1]]
            return Frame(strings[function[3]], strings[function[4]], line[2], function[5])

        locations = {key: [make_frame(_parse_scalars(line)) for line in _parse_message(message)[4]]
                     for key, message in _index_by_id(fields[4]).items()}
        self.stacks = {name: Counter() for name in self.types}
        for sample in map(_parse_scalars, fields[2]):
            stack = tuple(frame for key in _parse_packed(sample[1]) for frame in locations[key])
            for name, value in zip(self.types, _parse_packed(sample[2]), strict=True):
                self.stacks[name] += {stack: value}


def trace_stacks(execution):
    """Returns the stacks before and after each branch: an address, then (call, return address) for each caller."""
    (text,), bias, callers, stacks = read_binary(execution.program).text, get_load_bias(execution), [], []
    targets = [target - bias for _, target, _ in execution.branches if 0 <= target - bias - text.address < text.size]
    code = run_command("objdump", "-d", "--no-show-raw-insn", f"--start-address={min(targets)}", execution.program)
    instructions = re.findall(r"^ *(\w+):\t(?:notrack |bnd |repz )?(\w+)", code, re.M)
    successors = {int(address, 16): int(next_address, 16)
                  for (address, mnemonic), (next_address, _) in zip(instructions, instructions[1:])
                  if mnemonic == "call"}
    for source, target, _ in execution.branches:
        stacks.append((source, *callers))
        if source - bias in successors:
            callers.insert(0, (source, successors[source - bias] + bias))
        elif callers and target == callers[0][1]:
            callers.pop(0)
        stacks.append((target, *callers))
    return stacks


def get_load_bias(execution):
    (text,) = read_binary(execution.program).text
    start, _, offset, _ = next(mapping for mapping in execution.maps if mapping[3] == str(execution.program))
    return start - offset + text.offset - text.address


def write_stack_recording(execution, stacks, path):
    """Writes an IP sample with a call chain for each of `stacks`, which are from trace_stacks()."""
    records = [STACK_EVENT.encode_mmap(PID, 1, *mapping) for mapping in execution.maps]
    for address, *callers in stacks:
        chain = [pd.CONTEXT_USER, address, *(return_address for _, return_address in callers)]
        records.append(STACK_EVENT.encode_sample(PID, 2, address, call_chain=chain))
    path.write_bytes(pd.encode_recording([STACK_EVENT], records))
    return path


def symbolize_stacks(symbolizer, execution, stacks, debug_file=None):
    """Returns what Profile.stacks must hold for `stacks`, according to llvm-symbolizer and the DWARF."""
    (text,), bias = read_binary(execution.program).text, get_load_bias(execution)
    link_stacks = Counter((address - bias, *(call - bias for call, _ in callers)) for address, *callers in stacks)
    addresses = sorted({address for stack in link_stacks for address in stack
                        if 0 <= address - text.address < text.size})
    results = json.loads(run_command(symbolizer, "--output-style=JSON", "--no-demangle", "--obj",
                                     debug_file or execution.program, *map(hex, addresses)))
    frames = {address: [Frame(frame["FunctionName"], frame["FileName"], frame["Line"], frame["StartLine"])
                        for frame in result["Symbol"]] for address, result in zip(addresses, results, strict=True)}
    # llvm-symbolizer has no names for PLT stubs. The traced programs call only this one.
    frames |= {address: [Frame("raise@PLT")] for address in frames if frames[address] == [Frame("_init")]}
    expected = Counter()
    for stack, count in link_stacks.items():
        if frames.keys() & stack:
            expected[tuple(frame for address in stack for frame in frames.get(address, [EXTERNAL_FRAME]))] += count
    return expected
