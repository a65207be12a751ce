"""Derives the true call stacks of a traced x86-64 build, records them, and reads the stacks of a pprof profile."""

import gzip
import itertools
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from support import perf_data_builder as pd
from support.export_readers import parse_message_fields
from support.paths import PROGRAMS
from support.sample_recordings import PID
from support.source_profiles import LLD

STACK_EVENT = pd.Event(pd.IP | pd.TID | pd.TIME | pd.CALLCHAIN | pd.BRANCH_STACK)
STACK_DEPTH = 32
EXTERNAL = 0  # the address of frames in other binaries


class Frame(NamedTuple):
    call_site: int
    return_address: int


def compile_contexts(builds, *flags):
    """Returns the Build of contexts.c with pseudo probes, from the BuildFactory `builds`."""
    return builds.compile_text((PROGRAMS / "contexts.c").read_text(), "clang-22", LLD, "-g", "-no-pie", "-Wl,-z,now",
                               "-fpseudo-probe-for-profiling", "-fno-unroll-loops", *flags)


def classify_branch(code):
    """Returns the type flag of the branch instruction whose bytes start `code`."""
    opcode, operand = bytes(itertools.dropwhile(lambda byte: byte in b"\xf2\xf3\x3e" or byte >> 4 == 4, code))[:2]
    if opcode == 0xe8 or (opcode == 0xff and operand >> 3 & 7 == 2):
        return pd.CALL
    if opcode in (0xc2, 0xc3):
        return pd.RETURN
    return pd.JUMP if opcode in (0xe9, 0xeb, 0xff) else pd.CONDITIONAL


class StackTrace:
    """The trace of a Build that is not a PIE. `stacks[i]` are the frames after `branches[i]`, outermost first."""

    def __init__(self, build):
        self.build, self.program = build, build.program
        images = [(start, Path(path).read_bytes()[offset:offset + length])
                  for start, length, offset, path in build.execution.maps if path.startswith("/")]
        branches = [(source, target, classify_branch(image[source - start:source - start + 8]))
                    for source, target, _ in build.execution.branches
                    for start, image in images if 0 <= source - start < len(image)]
        frames, open_calls = {}, []
        for index, (_, target, kind) in enumerate(branches):
            if kind == pd.CALL:
                open_calls.append(index)
            elif kind == pd.RETURN and open_calls:
                call_index = open_calls.pop()
                frames[call_index] = Frame(branches[call_index][0], target)
        # The trace starts and ends inside raise(), whose frames are omitted.
        self.branches, self.stacks, stack = branches[min(frames):open_calls[0]], [], ()
        for index, (_, _, kind) in enumerate(self.branches, min(frames)):
            stack = (*stack, frames[index]) if kind == pd.CALL else stack[:-1] if kind == pd.RETURN else stack
            self.stacks.append(stack)
        self.starts = range(0, len(self.branches) - STACK_DEPTH, 7)  # of the sampled runs of branches

    def is_internal(self, address):
        return any(path == str(self.program) and 0 <= address - start < length
                   for start, length, _, path in self.build.execution.maps)

    def encode_mappings(self, event, bias=0):
        return [event.encode_mmap(PID, 1, start + bias, length, offset, path,
                                  build_id=bytes.fromhex(self.build.build_id) if path == str(self.program) else b"")
                for start, length, offset, path in self.build.execution.maps]

    def get_chain(self, index, bias=0):
        addresses = [self.branches[index][1], *(frame.return_address for frame in reversed(self.stacks[index]))]
        return [pd.CONTEXT_USER, *(address + bias for address in addresses)]

    def encode_samples(self, starts, has_types=True, bias=0):
        """Returns hardware samples of STACK_EVENT, with all addresses moved by `bias`."""
        return [STACK_EVENT.encode_sample(
            PID, 9, self.branches[end - 1][1] + bias,
            [(source + bias, target + bias, kind * has_types)
             for source, target, kind in reversed(self.branches[start:end])],
            call_chain=self.get_chain(end - 1, bias)) for start in starts for end in [start + STACK_DEPTH]]

    def write_samples(self, path, starts=None, has_types=True, bias=0):
        samples = self.encode_samples(starts or self.starts, has_types, bias)
        path.write_bytes(pd.encode_recording([STACK_EVENT], [*self.encode_mappings(STACK_EVENT, bias), *samples]))
        return path

    def write_walks(self, path):
        """Writes a walk from the target of the branch at each of `starts`."""
        walks = [pd.Walk(self.branches[start][1], self.branches[start + 1:start + STACK_DEPTH], pd.FULL_DEPTH, 0,
                         call_chain=self.get_chain(start + STACK_DEPTH - 1)) for start in self.starts]
        path.write_bytes(pd.encode_walks(b"".join(self.encode_mappings(pd.WALK_EVENT)), walks, PID))
        return path

    def count_stacks(self, indices):
        """Returns the stacks after the branches at `indices`, as read_pprof_stacks() does."""
        counts = Counter()
        for index in indices:
            addresses = [self.branches[index][1], *(frame.call_site for frame in reversed(self.stacks[index]))]
            stack = []
            for is_internal, group in itertools.groupby(addresses, self.is_internal):
                stack += group if is_internal else [EXTERNAL]
            counts[tuple(stack)] += stack != [EXTERNAL]
        return +counts


def read_packed_varints(data):
    """Returns the numbers in the packed field `data`."""
    values, value, shift = [], 0, 0
    for byte in data:
        value, shift = value | (byte & 0x7f) << shift, shift + 7
        if byte < 0x80:
            values.append(value)
            value = shift = 0
    return values


def read_pprof_stacks(data):
    """Returns the sample count of each stack, which is a tuple of addresses, innermost first."""
    fields = list(parse_message_fields(gzip.decompress(data)))
    locations = [dict(parse_message_fields(value)) for number, value in fields if number == 4]
    addresses = {location[1]: location.get(3, EXTERNAL) for location in locations}
    counts = Counter()
    for sample in (dict(parse_message_fields(value)) for number, value in fields if number == 2):
        counts[tuple(addresses[key] for key in read_packed_varints(sample[1]))] += read_packed_varints(sample[2])[0]
    return +counts
