"""Builds and traces the programs of the BOLT tests, and runs llvm-bolt on their profiles."""

import os
import re
import struct
import subprocess
from pathlib import Path

import pytest

from support import single_step
from support.service import COMMAND_TIMEOUT
from support.single_step import run_command

SYSROOT = "/usr/aarch64-linux-gnu"
LLD = "--ld-path=/usr/bin/ld.lld-22"
EM_AARCH64 = 183


def compile_twice(require_tool, source, program, compiler, *flags):
    """Links `program` from two objects of `source`, the second compiled with -DTWIN."""
    command = [require_tool(compiler), "-O2", "-w", *flags]
    if "--target=aarch64-linux-gnu" in flags and not Path(SYSROOT, "lib/libstdc++.so.6").exists():
        pytest.skip("libstdc++-12-dev-arm64-cross is not installed")
    run_command(*command, "-DTWIN", "-c", source, "-o", program.with_suffix(".o"))
    run_command(*command, source, program.with_suffix(".o"), "-Wl,--build-id", "-o", program)


def trace_for_bolt(require_tool, stepper, program, **environment):
    """Returns the Execution of `program`, which is emulated if it is for AArch64."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        if struct.unpack_from("<H", program.read_bytes(), 18) == (EM_AARCH64,):
            return single_step.emulate_program(require_tool("qemu-aarch64"), program, "-L", SYSROOT)
        patch.setenv("TRAPS", "1")
        return single_step.trace_program(stepper, program)


def run_llvm_bolt(require_tool, version, binary, profile, *flags, output=os.devnull):
    """Runs llvm-bolt and returns (count of functions with a profile, count of functions with a stale profile)."""
    result = subprocess.run([require_tool(f"llvm-bolt-{version}"), binary, "-data", profile, "-o", output, *flags],
                            capture_output=True, text=True, check=False, timeout=COMMAND_TIMEOUT)
    text = result.stdout + result.stderr
    assert result.returncode == 0 and "invalid profile data" not in text, text
    stale = re.search(r"(\d+) \(\S+ of all profiled\) functions? have invalid", text)
    return int(re.search(r"(\d+) out of \d+ functions in the binary", text)[1]), int(stale[1]) if stale else 0
