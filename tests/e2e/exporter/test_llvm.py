"""Validates LLVM sample profiles and address-level formats with llvm-profgen, clang, rustc and create_gcov."""

import os
import re

import pytest

from llvm import llvm_tools
from support import single_step, source_profiles
from support.single_step import run_command
from support.source_profiles import LLD, PROFILING_FLAG, PROGRAMS, get_function_names, get_warnings, read_profile

C_BUILD = ("clang-22", "deep_inlining.c")
BUILDS = {
    "C": C_BUILD,
    "C++": ("clang++-22", "nested.cpp", LLD),
    "AArch64": (*C_BUILD, LLD, "--target=aarch64-linux-gnu", "-no-pie", "-DSIGNAL=0"),
}

get_execution = pytest.fixture(scope="module")(source_profiles.make_execution_factory)


@pytest.fixture
def run_profgen(require_tool):
    """run_profgen(program, *flags) returns the text output of llvm-profgen."""
    require_tool("llvm-profgen-22")
    return llvm_tools.run_profgen


def write_profile(bm, format_name, execution, kind="stacks"):
    path = execution.program.with_name(f"{kind}.{format_name}")
    assert not get_warnings(bm("convert", getattr(execution, kind), "-b", execution.program, "-f", format_name, "-o",
                               path))
    return path


@pytest.mark.parametrize("build", BUILDS)
def test_unsymbolized_profile_matches_llvm_profgen(bm, require_tool, get_execution, run_profgen, build):
    require_tool("perf")
    execution = get_execution(*BUILDS[build])
    expected = run_profgen(execution.program, f"--perfdata={execution.stacks}", "--skip-symbolization")
    assert write_profile(bm, "llvm-unsymbolized", execution).read_text().split() == expected.split()


@pytest.mark.parametrize("kind", ["stacks", "ips"])
@pytest.mark.parametrize("build", BUILDS)
def test_sample_profile_matches_llvm_profgen(bm, require_tool, get_execution, run_profgen, build, kind):
    execution = get_execution(*BUILDS[build])
    tables = write_profile(bm, "llvm-unsymbolized", execution, kind)
    expected = read_profile(run_profgen(execution.program, f"--unsymbolized-profile={tables}"))
    actual = write_profile(bm, "llvm", execution, kind)
    assert read_profile(actual.read_text()) == expected
    assert read_profile(run_command(require_tool("llvm-profdata-22"), "merge", "--sample", "--text", actual, "-o",
                                    "-")) == expected
    assert len(get_function_names(expected)) >= 4 and max(map(len, expected)) >= (14 if build == "C++" else 5)


def test_sample_program_has_duplication_factors(require_tool, get_execution):
    """Ensures that the llvm-profgen comparison covers duplication factors.

    In a discriminator, the factor follows the base discriminator, so a value above 127 contains a factor.
    """
    table = run_command(require_tool("llvm-dwarfdump-22"), "--debug-line", get_execution(*C_BUILD).program)
    assert any(int(raw) > 127 for raw in re.findall(r"^0x\w+(?: +\d+){4} +(\d+)", table, re.M))


def test_clang_uses_the_profile(bm, get_execution):
    path = write_profile(bm, "llvm", get_execution(*C_BUILD))
    command = ["clang-22", "-O2", "-g", PROFILING_FLAG, f"-fprofile-sample-use={path}", "-Werror", "-S", "-o", "-",
               PROGRAMS / "deep_inlining.c"]
    code = run_command(*command, "-emit-llvm")
    entry = re.search(r"@dispatch\(.*!prof (!\d+)", code)[1]
    count = int(re.search(rf'{entry} = !{{!"function_entry_count", i64 (\d+)', code)[1])
    assert count == pytest.approx(read_profile(path.read_text())["dispatch", "head"], rel=0.2)
    assert '"branch_weights"' in code and re.search(r"icmp eq ptr %\w+, @usual", code)
    assert re.search(r"\.section\s+\.text\.hot\.[^:]*\nusual:", run_command(*command))


@pytest.mark.parametrize("kind", ["stacks", "ips"])
def test_create_gcov_reads_autofdo_text(bm, require_tool, get_execution, tmp_path, kind):
    execution = get_execution("gcc", "deep_inlining.c", "-gdwarf-4")
    run_command(require_tool("create_gcov"), f"--binary={execution.program}", "--profiler=text",
                f"--use_lbr={kind == 'stacks'}", f"--profile={write_profile(bm, 'autofdo-text', execution, kind)}",
                f"--gcov={tmp_path}/afdo", "--gcov_version=1")
    dump = run_command("dump_gcov", "--gcov_version=1", tmp_path / "afdo")
    head = read_profile(write_profile(bm, "llvm", execution, kind).read_text())["usual", "head"]
    assert re.search(rf"^usual total:[1-9]\d* head:{head}$", dump, re.M), dump


@pytest.mark.parametrize("kind", ["stacks", "ips"])
@pytest.mark.parametrize("format_name", ["llvm-unsymbolized", "autofdo-text"])
@pytest.mark.parametrize("build", ["C", "C++"])
def test_address_formats_round_trip(bm, get_execution, tmp_path, build, format_name, kind):
    execution = get_execution(*BUILDS[build])
    text = tmp_path / "text"
    result = bm("convert", getattr(execution, kind), "-b", execution.program, "-f", format_name, "-o", text)
    assert bool(get_warnings(result)) == (format_name == "autofdo-text" and LLD in BUILDS[build])
    assert bm.export_profile(format_name, text, "-b", execution.program) == text.read_bytes()
    assert bm.export_profile("llvm", text, "-b", execution.program) == write_profile(bm, "llvm", execution,
                                                                                     kind).read_bytes()


def test_rust_profile_matches_llvm_profgen_and_is_used_by_rustc(bm, require_tool, stepper, run_profgen, tmp_path):
    program, nightly_environment = tmp_path / "app", {**os.environ, "RUSTC_BOOTSTRAP": "1"}
    command = [require_tool("rustc"), "-O", "-Cdebuginfo=1", "-Zdebug-info-for-profiling", PROGRAMS / "generic.rs"]
    run_command(*command, "-o", program, env=nightly_environment)
    execution = single_step.trace_program(stepper, program)
    path = write_profile(bm, "llvm", execution)
    tables = write_profile(bm, "llvm-unsymbolized", execution)
    assert read_profile(path.read_text()) == read_profile(run_profgen(program, f"--unsymbolized-profile={tables}"))
    code = run_command(*command, f"-Zprofile-sample-use={path}", "--emit=llvm-ir", "-o", "-", env=nightly_environment,
                       cwd=tmp_path)
    assert re.search(r'"function_entry_count", i64 [1-9]\d', code)
