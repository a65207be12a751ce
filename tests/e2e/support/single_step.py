"""Single-steps programs and writes their branches as branch-stack and IP-sample recordings."""

import platform
import re
import struct
import subprocess

import pytest

from support import perf_data_builder as pd
from support.elf_builder import read_binary
from support.sample_recordings import EVENT, OTHER_BIAS, PID
from support.service import COMMAND_TIMEOUT

IP_EVENT = pd.Event(pd.IP | pd.TID | pd.TIME)


def run_command(*command, **options):
    """Runs `command`, asserts exit status 0 and returns its stdout."""
    result = subprocess.run([str(word) for word in command], capture_output=True, check=False,
                            timeout=COMMAND_TIMEOUT, **options)
    assert result.returncode == 0, (result.stdout + result.stderr).decode(errors="replace")
    return result.stdout.decode(errors="replace")


class Execution:
    """A traced execution. `stacks` and `ips` are the paths of its branch-stack and IP-sample recordings.

    `maps` contains (start, length, offset, path); `branches` contains (source, target), oldest first.
    """

    def __init__(self, program, maps, branches):
        self.program, self.maps = program, maps
        self.branches = [(*branch, pd.PREDICTED if i % 11 else pd.MISPREDICTED) for i, branch in enumerate(branches)]
        self.stacks = self.write_recording(program.with_name("stacks.data"), EVENT)
        self.ips = self.write_recording(program.with_name("ips.data"), IP_EVENT)

    def write_recording(self, path, event):
        records = [event.encode_comm(PID, 1, self.program.name, is_exec=True)]
        records += [event.encode_mmap(PID, 2, *mapping) for mapping in self.maps]
        for end in range(32, len(self.branches), 13):
            stack = self.branches[end - 32:end][::-1]
            records.append(event.encode_sample(PID, end, stack[0][1], stack))
        path.write_bytes(pd.encode_recording([event], records))
        return path


def trace_program(stepper, program, *arguments):
    """Single-steps `program` from its first SIGTRAP to its second, and returns the Execution."""
    if platform.machine() != "x86_64":
        pytest.skip("the single-stepper decodes only x86-64")
    result = subprocess.run([stepper, program, *arguments], capture_output=True, text=True, timeout=COMMAND_TIMEOUT)
    if result.returncode == 77:
        pytest.skip(result.stderr.strip())
    assert result.returncode == 0, result.stderr
    maps = [(int(start, 16), int(end, 16) - int(start, 16), int(offset, 16), path) for start, end, offset, path
            in re.findall(r"^map (\w+)-(\w+) r-xp (\w+) \S+ \d+ +(.+)$", result.stdout, re.M)]
    return Execution(program, maps, [(int(source, 16), int(target, 16))
                                     for source, target in re.findall(r"^branch (\w+) (\w+)$", result.stdout, re.M)])


def emulate_program(qemu, program, *flags):
    """Traces the non-PIE AArch64 `program` under QEMU. All library code maps to the address OTHER_BIAS."""
    segments = read_binary(program).text
    log = program.with_name("steps.log")
    address_filter = ",".join(f"{text.address}+{text.size}" for text in segments)
    run_command(qemu, *flags, "-singlestep", "-d", "exec,nochain", "-dfilter", address_filter, "-D", log, program)
    steps = [int(pc, 16) for pc in re.findall(r"\[\w+/(\w+)/", log.read_text())]
    code, branches = program.read_bytes(), []
    for pc, next_pc in zip(steps, steps[1:]):
        text = next(text for text in segments if 0 <= pc - text.address < text.size)
        (word,) = struct.unpack_from("<I", code, pc - text.address + text.offset)
        if word == 0xd61f0220 or (word >> 16 == 0xd63f and next_pc == pc + 4):  # br x17 in the PLT, or blr to a library
            branches += [(pc, OTHER_BIAS), (OTHER_BIAS + 4, next_pc)]
        elif next_pc != pc + 4 or word >> 26 == 5 or word >> 24 == 0xd6:  # b and br are always taken
            branches.append((pc, next_pc))
    return Execution(program, [(text.address, text.size, text.offset, str(program)) for text in segments], branches)
