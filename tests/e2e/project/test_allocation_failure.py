"""A failed allocation gives an error or the correct output, and never a crash, a leak or a partial file."""

import os
import re
import shutil

import pytest

from exporter.bolt_tools import compile_twice, trace_for_bolt
from mapping.traced_builds import BuildFactory
from mapping.traced_stacks import StackTrace, compile_contexts
from llvm import llvm_tools
from pprof.pprof_tools import trace_go_program
from support import perf_data_builder as pd
from support import program_generator, source_profiles, spe_builder
from support.paths import PROGRAMS
from support.sample_recordings import BIAS, PID, generate_records
from support.single_step import run_command

pytestmark = pytest.mark.slow

# The number of allocations to fail in each command, evenly spaced. 0 fails every one in turn.
FAILURE_COUNT = int(os.environ.get("BRANCHMILL_ALLOCATION_FAILURES", "12"))


@pytest.fixture
def assert_failures_are_handled(bm, tmp_path):
    """assert_failures_are_handled(*args) runs a command that writes to stdout or to the relative path "output"."""
    program = bm.path.with_name("tests") / "branchmill_failing_allocator"
    if not program.exists() or os.environ.get("BRANCHMILL_EMULATED"):
        pytest.skip(f"{program} is not built natively; configure with -DBM_TESTS=ON")
    directory = tmp_path / "working_directory"

    def run_with_failure(number, args):
        directory.mkdir()
        result = type(bm)(program)(*args, cwd=directory, text=False, status=None,
                                   env=os.environ | {"BRANCHMILL_FAIL_ALLOCATION": str(number)})
        files = {path.name: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
        shutil.rmtree(directory)
        return result, files

    def check_command(*args):
        expected, expected_files = run_with_failure(0, args)
        assert expected.returncode == 0 and (expected.stdout or expected_files), expected.stderr
        allocation_count = int(re.search(r"^allocations: (\d+)$", expected.stderr, re.M)[1])
        error_count = 0
        for number in range(1, allocation_count + 1, max(allocation_count // FAILURE_COUNT, 1) if FAILURE_COUNT else 1):
            result, files = run_with_failure(number, args)
            message = f"allocation {number} of {allocation_count}: status {result.returncode}\n{result.stderr}"
            if result.returncode:
                error_count += 1
                assert result.returncode == 1 and "memory" in result.stderr, message
                assert files.items() <= expected_files.items(), message
            else:
                assert (result.stdout, files) == (expected.stdout, expected_files), message
        assert error_count
    return check_command


@pytest.fixture
def recording(app, lib, write_perf_data):
    return write_perf_data(generate_records([app, lib], 500))


@pytest.fixture(scope="module")
def execution(require_tool, stepper, tmp_path_factory):
    get_execution = source_profiles.make_execution_factory(require_tool, stepper, tmp_path_factory)
    return get_execution("clang++-22", "nested.cpp", "-gsplit-dwarf")


@pytest.mark.parametrize("thread_count", [1, 3])
def test_recording_reader(assert_failures_are_handled, recording, thread_count):
    assert_failures_are_handled("convert", recording, "-j", thread_count, "-o", "output")


def test_sum_of_inputs(bm, assert_failures_are_handled, recording, output_path):
    bm("convert", recording, "-o", output_path)
    assert_failures_are_handled("report", "--json", "-j1", recording, output_path)


def test_arm_spe_reader(assert_failures_are_handled, app, write_perf_data):
    address = BIAS + app.text[0].address
    records = [spe_builder.encode_auxtrace_info(), app.encode_mappings(spe_builder.EVENT, PID, 1, BIAS),
               spe_builder.encode_trace(spe_builder.Operation(address + 8, address + 64, tid=PID), tid=PID), pd.ROUND]
    assert_failures_are_handled("report", "-j1", write_perf_data(records, [spe_builder.EVENT]))


@pytest.mark.parametrize("format_name", ["bolt-preagg", "autofdo-text", "propeller"])
def test_import(bm, assert_failures_are_handled, execution, tmp_path, format_name):
    bm("convert", execution.stacks, "-b", execution.program, "-f", format_name, "-o", tmp_path / "input")
    assert_failures_are_handled("convert", "-j1", tmp_path / "input", "-o", "output")


def test_store_reader(assert_failures_are_handled, service, recording):
    service.ingest_recording(recording)
    assert_failures_are_handled("convert", "-j1", service.store, "-o", "output")


@pytest.mark.parametrize("format_name", ["profile", "propeller", "symbol-order", "bolt-fdata", "bolt-yaml",
                                         "bolt-preagg", "gcov", "llvm", "llvm-unsymbolized", "autofdo-text", "heatmap",
                                         "sections-csv", "pprof"])
def test_export(assert_failures_are_handled, execution, format_name):
    assert_failures_are_handled("convert", "-j1", execution.stacks, "-b", execution.program, "-f", format_name,
                                "-o", "output", *(["--gcc", 16] if format_name == "gcov" else []))


@pytest.mark.parametrize("flags, has_contexts", [((llvm_tools.PROBE_FLAG,), False), ((llvm_tools.PROBE_FLAG,), True),
                                                 ((), True)])
def test_llvm_export(assert_failures_are_handled, require_tool, stepper, tmp_path_factory, flags, has_contexts):
    get_execution = source_profiles.make_execution_factory(require_tool, stepper, tmp_path_factory)
    execution = get_execution("clang-22", "callers.c", "-std=c23", *flags)
    recording = llvm_tools.write_stack_recordings(execution)[0] if has_contexts else execution.stacks
    assert_failures_are_handled("convert", "-j1", recording, "-b", execution.program, "-f", "llvm-extbinary", "-o",
                                "output")


def test_export_of_go_binary(assert_failures_are_handled, stepper, tmp_path):
    execution = trace_go_program(stepper, tmp_path)
    assert_failures_are_handled("convert", "-j1", execution.stacks, "-b", execution.program, "-f", "pprof",
                                "-o", "output")


def test_export_of_every_binary(assert_failures_are_handled, recording):
    assert_failures_are_handled("convert", "-j1", recording, "-f", "bolt-preagg", "-o", "output")


def test_layout_of_walks(bm, assert_failures_are_handled, require_tool, sampling_privileges, output_path, tmp_path):
    source, program = tmp_path / "program.c", tmp_path / "program"
    source.write_text(program_generator.generate_source(function_count=8))
    run_command(require_tool("clang-22"), source_profiles.LLD, "-O2", "-ffreestanding", "-nostdlib", "-static",
                "-g", "-fbasic-block-address-map", "-DROUNDS=400000", source, "-o", program)
    bm("record", "-d", "1", "-o", output_path, "--", program, text=False)
    assert_failures_are_handled("convert", "-j1", output_path, "-b", program, "-f", "propeller-layout", "-o", "output")


@pytest.mark.parametrize("options", [[], ["--json"], ["--heatmap"]], ids=["text", "json", "heatmap"])
def test_report(assert_failures_are_handled, execution, options):
    assert_failures_are_handled("report", "-j1", execution.stacks, "-b", execution.program, *options)


def test_diff(assert_failures_are_handled, execution):
    assert_failures_are_handled("diff", "-j1", execution.stacks, execution.ips, "-b", execution.program)


def test_mapping_of_contexts(assert_failures_are_handled, require_tool, stepper, tmp_path_factory):
    builds = BuildFactory(require_tool, stepper, tmp_path_factory)
    old, new = StackTrace(compile_contexts(builds)), compile_contexts(builds, "-DINLINED")
    recording = old.write_samples(old.program.with_name("input.data"), old.starts[:50])
    assert_failures_are_handled("convert", "-j1", recording, "-b", old.program, "--target", new.program,
                                "-o", "output")


def test_mapping(assert_failures_are_handled, require_tool, stepper, tmp_path):
    for name, flags in (("old", ["-fno-inline"]), ("new", ["-DEDITED", "-DRENAMED"])):
        compile_twice(require_tool, PROGRAMS / "releases.cpp", tmp_path / name, "g++", "-g1", *flags)
    recording = trace_for_bolt(require_tool, stepper, tmp_path / "old").stacks
    assert_failures_are_handled("report", "--json", "-j1", recording, "-b", tmp_path / "old",
                                "--target", tmp_path / "new")
