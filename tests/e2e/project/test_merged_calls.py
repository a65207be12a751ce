"""Checks that clang promotes an indirect call that had no source location in the profiled build."""

import re

import pytest

from support import single_step
from support.paths import PROGRAMS
from support.single_step import run_command

SOURCE = PROGRAMS / "merged_calls.c"
USUAL_CALL_LINE = next(number for number, line in enumerate(SOURCE.read_text().splitlines(), 1)
                       if "the usual call" in line)
PROBE_FLAG = "-fpseudo-probe-for-profiling"


@pytest.fixture
def profile_program(bm, require_tool, stepper, tmp_path):
    """profile_program(*flags) returns the compiler command and the paths of the LLVM profile and of llvm-profgen's."""
    def write_profiles(*flags):
        command = [require_tool("clang-22"), "-O2", "-g", *flags, SOURCE]
        program, profile, tables, reference = (tmp_path / name for name in ("app", "prof", "tables", "reference"))
        run_command(*command, "-Wl,--build-id", "-o", program)
        recording = single_step.trace_program(stepper, program).stacks
        bm("convert", recording, "-b", program, "-f", "llvm", "-o", profile)
        bm("convert", recording, "-b", program, "-f", "llvm-unsymbolized", "-o", tables)
        run_command(require_tool("llvm-profgen-22"), f"--binary={program}", f"--unsymbolized-profile={tables}",
                    "--use-offset=0", "--format=text", "-o", reference)
        return command, profile, reference
    return write_profiles


def find_promoted_lines(command, profile):
    """Returns the source lines at which clang promotes a call to hash_key()."""
    remarks = profile.with_name("remarks.yaml")
    run_command(*command, f"-fprofile-sample-use={profile}", f"-foptimization-record-file={remarks}",
                "-foptimization-record-passes=pgo-icall-prom", "-c", "-o", profile.with_name("app.o"))
    return [int(line) for line in re.findall(r"Name: +Promoted\n.*?Line: (\d+).*?DirectCallee: +\S*hash_key",
                                             remarks.read_text(), re.S)]


@pytest.mark.parametrize("flag", ["-fdebug-info-for-profiling", PROBE_FLAG])
def test_clang_promotes_the_usual_one_of_two_merged_calls(profile_program, flag):
    command, profile, reference = profile_program(flag)
    assert find_promoted_lines(command, reference) == []
    assert find_promoted_lines(command, profile) == [USUAL_CALL_LINE]


def test_no_probe_is_restored_if_a_select_replaced_the_branch(profile_program):
    """The first missing probe is then that of the rare block, which must not get the count of the call."""
    _, profile, reference = profile_program(PROBE_FLAG, "-DSELECT")
    assert "hash_key" in profile.read_text()
    assert sorted(profile.read_text().splitlines()) == sorted(reference.read_text().splitlines())
