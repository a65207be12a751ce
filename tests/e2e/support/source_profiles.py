"""Builds programs with two compile units for source-level profile tests, and parses LLVM's text profile format."""

import functools
import re
from pathlib import Path

import pytest

from support import single_step
from support.paths import PROGRAMS
from support.single_step import run_command

SYSROOT = Path("/usr/aarch64-linux-gnu")
LLD = "--ld-path=/usr/bin/ld.lld-22"
PROFILING_FLAG = "-fdebug-info-for-profiling"


def build_program(directory, compiler, source, *flags):
    """Links DIRECTORY/app from main.o and twin.o. Debug information flags do not change its machine code."""
    directory.mkdir(exist_ok=True)
    command = [compiler, "-O2", "-w", "-g", *([PROFILING_FLAG] if "clang" in compiler else []), *flags]
    run_command(*command, "-c", PROGRAMS / source, "-o", "main.o", cwd=directory)
    run_command(*command, "-c", PROGRAMS / source, "-DTWIN", "-o", "twin.o", cwd=directory)
    run_command(compiler, "-Wl,--build-id", *command[1:], "main.o", "twin.o", "-o", "app", cwd=directory)
    return directory / "app"


def make_execution_factory(require_tool, stepper, tmp_path_factory):
    """Fixture function. Returns a cached get_execution(compiler, source, *flags) that returns an Execution."""
    @functools.cache
    def get_execution(compiler, source, *flags):
        require_tool(compiler)
        is_arm = "--target=aarch64-linux-gnu" in flags
        if is_arm and not (SYSROOT / "lib/libstdc++.so.6").exists():
            pytest.skip("libstdc++-12-dev-arm64-cross is not installed")
        program = build_program(tmp_path_factory.mktemp("source"), compiler, source, *flags)
        if is_arm:
            return single_step.emulate_program(require_tool("qemu-aarch64"), program, "-L", SYSROOT)
        return single_step.trace_program(stepper, program)
    return get_execution


def read_profile(text):
    """Returns the counts of an LLVM text profile, keyed by tuples that start with the inline stack.

    The keys are stack (the total), (*stack, "head"), (*stack, location) and (*stack, location, target). Metadata
    has the keys (*stack, "!CFGChecksum") and (*stack, "!Attributes").
    """
    counts, stack = {}, []
    for line in text.splitlines():
        depth = len(line) - len(line.lstrip(" "))
        del stack[depth:]
        if not depth:
            name, total, head = line.rsplit(":", 2)
            stack.append(name)
            entries = {(name,): total, (name, "head"): head}
        elif match := re.fullmatch(r" +([\d.]+|!\w+): (\d+)(.*)", line):
            entries = {(*stack, match[1]): match[2],
                       **{(*stack, match[1], name): count for name, count in re.findall(r" (.+?):(\d+)", match[3])}}
        else:
            call, total = line.strip().rsplit(":", 1)
            stack.append(call)
            entries = {tuple(stack): total}
        assert not entries.keys() & counts.keys(), line
        counts.update({key: int(count) for key, count in entries.items()})
    return counts


def get_function_names(counts):
    return {key[0] for key in counts}


def get_warnings(result):
    """Returns the warning lines of result.stderr, except the warning about too few samples."""
    return [line for line in result.stderr.splitlines() if "warning" in line and "too few" not in line]
