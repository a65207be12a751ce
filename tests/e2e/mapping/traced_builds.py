"""Builds and traces releases of a program, and compares a mapped profile with the target's own trace."""

import functools
import re
from collections import Counter

from exporter.bolt_tools import LLD, compile_twice, trace_for_bolt
from support import perf_data_builder as pd
from support.export_readers import EXTERNAL_ADDRESS, read_preagg
from support.paths import PROGRAMS
from support.sample_recordings import EVENT, PID
from support.single_step import IP_EVENT, run_command

SOURCE = PROGRAMS / "releases.cpp"
CLANG = ("clang++-22", LLD)
AARCH64 = (*CLANG, "--target=aarch64-linux-gnu", "-no-pie")
BLOCK_MAP = ("-ffunction-sections", "-fbasic-block-address-map")
STACK_DEPTH = 32


class Build:
    """A binary, and recordings of its complete trace that have its build ID. It is traced on first use."""

    def __init__(self, require_tool, stepper, program):
        self.require_tool, self.stepper, self.program = require_tool, stepper, program

    @functools.cached_property
    def build_id(self):
        return re.search(r"Build ID: (\w+)", run_command(self.require_tool("readelf"), "-n", self.program))[1]

    @functools.cached_property
    def execution(self):
        return trace_for_bolt(self.require_tool, self.stepper, self.program)

    @functools.cached_property
    def symbols(self):
        """The address range of each symbol, by mangled name."""
        listing = run_command(self.require_tool("llvm-nm-22"), "-S", "--defined-only", self.program)
        return {name: range(int(start, 16), int(start, 16) + int(size, 16))
                for start, size, name in re.findall(r"^(\w+) (\w+) [tT] (.+)$", listing, re.M)}

    def find_symbol(self, word):
        """Returns the address range of the only symbol without a suffix whose name contains `word`."""
        (addresses,) = [addresses for name, addresses in self.symbols.items() if word in name and "." not in name]
        return addresses

    def write_recording(self, name, event, records, recorded_path=None):
        """Writes the mappings and `records`. The recording gives `recorded_path` as the path of the binary."""
        maps = [event.encode_mmap(PID, 2, start, length, offset, str(recorded_path or path),
                                  build_id=bytes.fromhex(self.build_id))
                for start, length, offset, path in self.execution.maps if path == str(self.program)]
        path = self.program.with_name(name)
        path.write_bytes(pd.encode_recording([event], [*maps, *records]))
        return path

    def encode_stacks(self):
        """Returns samples whose stacks overlap by one branch, so that they contain every range once."""
        branches = self.execution.branches
        stacks = [branches[start:start + STACK_DEPTH][::-1] for start in range(0, len(branches), STACK_DEPTH - 1)]
        return [EVENT.encode_sample(PID, 9, stack[0][1], stack) for stack in stacks]

    @functools.cached_property
    def stacks(self):
        return self.write_recording("branches.data", EVENT, self.encode_stacks())

    @functools.cached_property
    def ips(self):
        """A recording with an IP sample at the source and at the target of each taken branch."""
        return self.write_recording("samples.data", IP_EVENT, [
            IP_EVENT.encode_sample(PID, 9, address) for branch in self.execution.branches for address in branch[:2]])


class BuildFactory:
    """Creates each Build in its own directory, under the file name "app"."""

    def __init__(self, require_tool, stepper, tmp_path_factory):
        self.require_tool, self.stepper, self.tmp_path_factory = require_tool, stepper, tmp_path_factory
        self.compile = functools.cache(self.compile)

    def create_empty(self):
        """Returns a Build whose program the caller writes."""
        return Build(self.require_tool, self.stepper, self.tmp_path_factory.mktemp("build") / "app")

    def compile(self, compiler, *flags, source=SOURCE):
        build = self.create_empty()
        compile_twice(self.require_tool, source, build.program, compiler, *flags)
        return build

    def compile_text(self, text, compiler, *flags, suffix=".c"):
        build = self.create_empty()
        source = build.program.with_suffix(suffix)
        source.write_text(text)
        run_command(self.require_tool(compiler), "-O2", "-w", "-Wl,--build-id", *flags, source, "-o", build.program)
        return build


def read_counts(bm, *arguments):
    return read_preagg(bm.export_profile("bolt-preagg", *arguments))


def read_own_counts(bm, build):
    return read_counts(bm, build.stacks, "-b", build.program)


def read_mapped_counts(bm, old, new):
    return read_counts(bm, old.stacks, "-b", old.program, "--target", new.program)


def count_executions(profile):
    """Returns the execution count of each address in the ranges of the Preagg `profile`."""
    counts = Counter()
    for (start, end), count in profile.ranges.items():
        counts.update(dict.fromkeys(range(start, end + 1), count))
    return counts


def count_by_source(edges):
    """Sums the taken branches in `edges` by internal source, because a mapped return may lack its target."""
    counts = Counter()
    for (source, _), count in edges.items():
        counts[source] += 0 if source in (0, EXTERNAL_ADDRESS) else count
    return counts


def compute_overlap(left, right):
    """Returns the shared part, from 0 to 1, of two Counters that are each normalized to a sum of 1."""
    left_total, right_total = left.total(), right.total()
    return sum(min(count / left_total, right[key] / right_total) for key, count in left.items())


def compute_cold_share(mapped, expected):
    """Returns the share of the executions in the Preagg `expected` that are in code without a count in `mapped`."""
    mapped_counts, expected_counts = count_executions(mapped), count_executions(expected)
    return sum(count for key, count in expected_counts.items() if not mapped_counts[key]) / expected_counts.total()


def assert_counts_are_similar(mapped, expected, min_overlap):
    """Asserts that two Preaggs overlap by `min_overlap`, have similar sums, and that under 1% is falsely cold."""
    mapped_branches, expected_branches = count_by_source(mapped.branches), count_by_source(expected.branches)
    scores = {"branch_overlap": compute_overlap(mapped_branches, expected_branches),
              "execution_overlap": compute_overlap(count_executions(mapped), count_executions(expected)),
              "sum_ratio": mapped_branches.total() / expected_branches.total(),
              "cold_share": compute_cold_share(mapped, expected)}
    print(scores)
    assert min(scores["branch_overlap"], scores["execution_overlap"]) >= min_overlap, scores
    assert min_overlap <= scores["sum_ratio"] <= 1 / min_overlap and scores["cold_share"] < 0.01, scores
