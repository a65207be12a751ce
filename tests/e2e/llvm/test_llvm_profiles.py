"""Checks pseudo probes, contexts, flow-sensitive discriminators and extbinary with llvm-profgen and clang."""

import re
import shutil
import struct

import pytest

from llvm.llvm_tools import (FS_FLAGS, PROBE_FLAG, UNIQUE_FLAG, export_text, read_nonzero_counts, run_profgen,
                             write_stack_recordings)
from support import single_step, source_profiles
from support.single_step import run_command
from support.source_profiles import LLD, PROFILING_FLAG, PROGRAMS, get_function_names, get_warnings, read_profile

LINES = ("clang-22", "callers.c", "-std=c23", UNIQUE_FLAG, "-DTWIN_NAME=twin_helper")
PROBES = (*LINES, PROBE_FLAG)
INLINED_PROBES = ("clang-22", "deep_inlining.c", PROBE_FLAG)
INLINED_FS = ("clang-22", "deep_inlining.c", *FS_FLAGS)
BUILDS = {
    "probes": INLINED_PROBES,
    "C++ probes": ("clang++-22", "nested.cpp", LLD, PROBE_FLAG),
    "flow-sensitive": INLINED_FS,
    "flow-sensitive probes": (*INLINED_PROBES, *FS_FLAGS),
    "ThinLTO": (*PROBES, LLD, "-flto=thin"),
}

get_execution = pytest.fixture(scope="module")(source_profiles.make_execution_factory)


@pytest.fixture(autouse=True)
def require_llvm(require_tool):
    for tool in ("llvm-profgen-22", "llvm-profdata-22", "llvm-objcopy-22", "llvm-objdump-22"):
        require_tool(tool)


def write_profile(bm, format_name, recording, program, *flags):
    path = recording.with_suffix(f".{format_name}")
    path.write_bytes(bm.export_profile(format_name, recording, "-b", program, *flags))
    return path


def compile_with_profile(build, profile, *flags):
    """Returns the IR of the main unit of `build`, compiled with `profile`."""
    compiler, source, *build_flags = build
    return run_command(compiler, "-O2", "-g", PROFILING_FLAG, *build_flags, f"-fprofile-sample-use={profile}",
                       "-Werror", "-S", "-emit-llvm", *flags, "-o", "-", PROGRAMS / source)


def get_entry_count(code, function):
    node = re.search(rf"^define .*@{function}\(.*!prof (!\d+)", code, re.M)[1]
    return int(re.search(rf'^{node} = !{{!"function_entry_count", i64 (-?\d+)', code, re.M)[1])


def get_stacks(counts, function):
    """Returns the inline stacks of `function`, as tuples of names without locations and unique suffixes."""
    stacks = (tuple(re.sub(r"^[\d.]+: |\.__uniq.*", "", frame) for frame in key) for key in counts
              if len(key) == 1 or ": " in key[-1])
    return {stack for stack in stacks if stack[-1] == function}


@pytest.mark.parametrize("build", BUILDS)
def test_profile_without_contexts_matches_llvm_profgen(bm, get_execution, build):
    execution = get_execution(*BUILDS[build])
    tables = write_profile(bm, "llvm-unsymbolized", execution.stacks, execution.program)
    expected = read_profile(run_profgen(execution.program, f"--unsymbolized-profile={tables}"))
    actual = read_profile(export_text(bm, execution.stacks, execution.program))
    assert actual == {key: count for key, count in expected.items() if expected[key[:1]]}
    assert len(get_function_names(actual)) >= 4
    assert any(key[-1] == "!CFGChecksum" for key in actual) == (PROBE_FLAG in BUILDS[build])
    assert (".llvm." in run_command("nm", execution.program)) == (build == "ThinLTO")
    if FS_FLAGS[1] in BUILDS[build]:
        assert any(re.fullmatch(r"\d+\.\d{6,}", key[-1]) for key in actual)


@pytest.mark.parametrize("build", [PROBES, INLINED_PROBES, INLINED_FS], ids=["calls", "inlined", "lines"])
def test_profile_with_contexts_matches_llvm_profgen(bm, get_execution, build):
    execution = get_execution(*build)
    recording, script = write_stack_recordings(execution)
    actual = read_nonzero_counts(export_text(bm, recording, execution.program, "--plain"))
    assert actual == read_nonzero_counts(run_profgen(execution.program, f"--perfscript={script}"))
    assert any(key[-1] == "!Attributes" and count & 2 for key, count in actual.items())


@pytest.mark.parametrize("build", [BUILDS["ThinLTO"], (*LINES, LLD, "-flto")], ids=["probes", "lines"])
def test_contexts_separate_callers_restore_tail_calls_and_collapse_recursion(bm, get_execution, build):
    execution = get_execution(*build)
    recording, _ = write_stack_recordings(execution)
    text = export_text(bm, recording, execution.program, "-j1")
    counts = read_profile(text)
    assert {stack[-2] for stack in get_stacks(counts, "choose")} == {"call_even", "call_odd"}
    assert {stack[-3:] for stack in get_stacks(counts, "run_twin")} == {("run_round", "forward", "run_twin")}
    assert all(stack.count("recurse") <= 2 for stack in get_stacks(counts, "recurse"))
    even_lines, odd_lines = ({key[-1] for key, count in counts.items() if count and len(key) > 2
                              and key[-3].endswith(caller) and key[-2].endswith("choose")}
                             for caller in ("call_even", "call_odd"))
    assert even_lines - odd_lines and odd_lines - even_lines
    assert text == export_text(bm, recording, execution.program, "-j3")


@pytest.mark.parametrize("build", [PROBES, LINES], ids=["probes", "lines"])
def test_callee_in_another_unit_keeps_its_counts_without_lto(bm, get_execution, build):
    execution = get_execution(*build)
    recording, _ = write_stack_recordings(execution)
    profile = write_profile(bm, "llvm", recording, execution.program)
    assert get_stacks(read_profile(profile.read_text()), "choose") == {("choose",)}
    assert get_entry_count(compile_with_profile(build, profile, "-DTWIN"), "choose") > 100


def test_call_to_another_binary_is_not_cold(bm, get_execution):
    execution = get_execution(*PROBES)
    recording, script = write_stack_recordings(execution)
    actual, peer = ({key for key, count in read_profile(text).items() if not count and key[-1] != "head"}
                    for text in (export_text(bm, recording, execution.program, "--plain"),
                                 run_profgen(execution.program, f"--perfscript={script}")))
    assert actual < peer and {key[-2].split()[-1] for key in peer - actual} <= {"main", "run_round"}


@pytest.mark.parametrize("format_name", ["llvm", "llvm-extbinary"])
def test_clang_applies_probe_profile(bm, get_execution, format_name):
    execution = get_execution(*INLINED_PROBES)
    code = compile_with_profile(INLINED_PROBES, write_profile(bm, format_name, execution.stacks, execution.program))
    head = read_profile(export_text(bm, execution.stacks, execution.program))["dispatch", "head"]
    assert get_entry_count(code, "dispatch") == pytest.approx(head, rel=0.2)
    assert '"branch_weights"' in code and re.search(r"icmp eq ptr %\w+, @usual", code)


@pytest.mark.parametrize("format_name", ["llvm", "llvm-extbinary"])
@pytest.mark.parametrize("probe_flags", [(), (PROBE_FLAG,)], ids=["lines", "probes"])
def test_clang_inlines_what_the_pre_inliner_chose(bm, get_execution, tmp_path, probe_flags, format_name):
    """The profiled build has noinline attributes that the optimized build lacks."""
    execution = get_execution(*LINES, *probe_flags)
    recording, _ = write_stack_recordings(execution)
    remarks = tmp_path / "remarks.yaml"
    compile_with_profile((*LINES, *probe_flags), write_profile(bm, format_name, recording, execution.program),
                         "-Dnoinline=used", f"-foptimization-record-file={remarks}")
    inlined = {re.search(r"Callee: +(\w+)", remark)[1] for remark in remarks.read_text().split("--- !")
               if remark.startswith("Passed") and re.search(r"Reason: +preinliner", remark)}
    assert inlined >= {"run_round", "call_even", "call_odd", "forward"}


@pytest.mark.parametrize("format_name, flags", [("llvm", ("-mllvm", "-profile-isfs")), ("llvm-extbinary", ())])
def test_clang_applies_flow_sensitive_profile(bm, get_execution, tmp_path, format_name, flags):
    execution = get_execution(*INLINED_FS)
    profile, remarks = tmp_path / "profile", tmp_path / "remarks.yaml"
    warnings = get_warnings(bm("convert", execution.stacks, "-b", execution.program, "-f", format_name, "-o", profile))
    assert ["-mllvm -profile-isfs" in warning for warning in warnings] == [True] * bool(flags)
    run_command("clang-22", "-O2", "-g", PROFILING_FLAG, *FS_FLAGS, *flags, f"-fprofile-sample-use={profile}", "-c",
                f"-foptimization-record-file={remarks}", PROGRAMS / "deep_inlining.c", "-o", tmp_path / "main.o")
    applied = [remark for remark in remarks.read_text().split("--- !") if "AppliedSamples" in remark]
    assert any(int(value) > 0xff for value in re.findall(r"Discriminator: +'(\d+)'", "".join(applied)))


@pytest.mark.parametrize("build, has_contexts", [(LINES, False), (LINES, True), (PROBES, False), (PROBES, True),
                                                 (INLINED_FS, False)])
def test_extbinary_has_the_content_and_summary_of_text(bm, get_execution, build, has_contexts):
    execution = get_execution(*build)
    recording = write_stack_recordings(execution)[0] if has_contexts else execution.stacks
    text, binary = (write_profile(bm, name, recording, execution.program) for name in ("llvm", "llvm-extbinary"))
    flags = ["--profile-isfs"] * (build == INLINED_FS)
    assert read_profile(run_command("llvm-profdata-22", "merge", "--sample", "--text", binary, "-o", "-")) == \
        read_profile(text.read_text())
    summaries = [run_command("llvm-profdata-22", "show", "--sample", "--detailed-summary", *flags, path)
                 .partition("Total functions")[2] for path in (text, binary)]
    assert summaries[0] and summaries[0] == summaries[1]


def test_symbol_list_makes_functions_that_never_ran_cold(bm, get_execution):
    execution = get_execution(*LINES)
    binary = write_profile(bm, "llvm-extbinary", execution.stacks, execution.program)
    listed = run_command("llvm-profdata-22", "show", "--sample", "--show-prof-sym-list", binary)
    assert {"main", "never", "choose"} <= set(listed.partition("symbol list")[2].split())
    assert get_entry_count(compile_with_profile(LINES, binary), "never") == 0
    text = write_profile(bm, "llvm", execution.stacks, execution.program)
    assert get_entry_count(compile_with_profile(LINES, text), "never") == -1


def test_function_that_is_new_in_the_target_is_not_cold(bm, get_execution):
    execution, target_build = get_execution(*PROBES), (*PROBES, "-Dnever=added")
    profile = write_profile(bm, "llvm-extbinary", write_stack_recordings(execution)[0], execution.program, "--target",
                            get_execution(*target_build).program)
    code = compile_with_profile(target_build, profile)
    assert get_entry_count(code, "added") == -1 and get_entry_count(code, "call_odd") > 0


def test_ip_samples_count_for_the_probes_of_their_block(bm, get_execution, tmp_path):
    execution = get_execution(*PROBES)
    # Every sample is at a branch, the last instruction of a block.
    shifted = single_step.Execution(tmp_path / "app", execution.maps, [branch[1::-1] for branch in execution.branches])
    counts = read_profile(export_text(bm, shifted.ips, execution.program))
    assert counts["call_even", "1"] > 0 and counts["forward", "1"] > 0 and "never" not in get_function_names(counts)


def test_outlined_code_is_counted_for_its_function(bm, get_execution):
    execution = get_execution(*PROBES, "-mllvm", "-hot-cold-split", "-mllvm", "-hotcoldsplit-threshold=-1")
    assert "choose.cold.1" in run_command("nm", execution.program)
    counts = read_profile(export_text(bm, execution.stacks, execution.program))
    [call] = [key for key in counts if len(key) == 3 and "report" in key[2]]
    assert call[0] == "choose" and counts[call] == pytest.approx(counts["choose", "head"] / 32, rel=0.3)
    assert not any(".cold" in key[-1] for key in counts)


def test_static_functions_with_one_name_get_their_own_probes(bm, get_execution):
    profiles = (read_profile(export_text(bm, execution.stacks, execution.program))
                for execution in (get_execution(*PROBES), get_execution(*PROBES, "-UTWIN_NAME")))
    separate, summed = ([count for key, count in counts.items() if len(key) == 1 and "helper" in key[0]]
                        for counts in profiles)
    assert len(separate) == 2 and all(separate) and summed == [sum(separate)]


def test_probes_need_no_debug_information_and_can_be_in_a_debug_file(bm, get_execution, tmp_path):
    execution = get_execution(*PROBES)
    recording, _ = write_stack_recordings(execution)
    expected, program, debug = export_text(bm, recording, execution.program), tmp_path / "app", tmp_path / "app.debug"
    run_command("llvm-objcopy-22", "--strip-debug", execution.program, program)
    # --plain ignores compile units, which only the debug information has.
    assert export_text(bm, recording, program, "--plain") == export_text(bm, recording, execution.program, "--plain")
    run_command("llvm-objcopy-22", "--strip-all", "--keep-section=.pseudo_probe", "--keep-section=.pseudo_probe_desc",
                execution.program, program)
    assert "need its symbol table" in bm("convert", recording, "-b", program, "-f", "llvm", "-o", "-", status=1).stderr
    run_command("llvm-objcopy-22", "--only-keep-debug", execution.program, debug)
    run_command("llvm-objcopy-22", "--strip-all", f"--add-gnu-debuglink={debug}", execution.program, program)
    assert export_text(bm, recording, program) == expected


def test_probes_of_a_shared_object(bm, stepper, tmp_path):
    library, program = tmp_path / "libtwin.so", tmp_path / "app"
    command = ["clang-22", "-O2", "-std=c23", "-g1", PROBE_FLAG, "-fno-unique-internal-linkage-names",
               "-Wl,--build-id", PROGRAMS / "callers.c"]
    run_command(*command, "-DTWIN", "-fPIC", "-shared", "-o", library)
    run_command(*command, library, "-Wl,-z,now", "-o", program)
    recording, _ = write_stack_recordings(single_step.trace_program(stepper, program))
    counts = read_profile(export_text(bm, recording, library))
    assert get_function_names(counts) - {"report"} == {"choose", "run_twin"} and counts["choose", "head"] > 0
    assert get_stacks(counts, "helper") == {("run_twin", "helper")}


def test_build_without_call_probes_produces_warning(bm, get_execution):
    execution = get_execution(*PROBES, "-g0")
    [warning] = get_warnings(bm("convert", execution.stacks, "-b", execution.program, "-f", "llvm", "-o", "-"))
    assert "no sampled call has a pseudo probe" in warning


GUID = struct.pack("<Q", 7)
DESCRIPTOR = GUID + struct.pack("<Q", 1) + b"\x01f"


@pytest.mark.parametrize("descriptors, probes, expected", [
    (DESCRIPTOR[:-1], GUID, ".pseudo_probe_desc, offset 0x0: truncated record in a section of size 17"),
    (DESCRIPTOR + DESCRIPTOR[:16] + b"\0", GUID, ".pseudo_probe_desc, offset 0x12: invalid function name of length 0"),
    (DESCRIPTOR, GUID + b"\x02\x00\x01\x80\x00", ".pseudo_probe, offset 0xd: truncated record in a section of size 13"),
    (DESCRIPTOR, GUID + b"\x01\x00\x01\x89\x00", ".pseudo_probe, offset 0xa: unknown probe kind 9"),
    (DESCRIPTOR, GUID + b"\x01\x00\x01\x90\x00", ".pseudo_probe, offset 0xa: unknown probe attributes 9"),
    (DESCRIPTOR, GUID + b"\x01\x00\x01\x00" + GUID, ".pseudo_probe, offset 0xa: unknown probe attributes 0"),
    (DESCRIPTOR, bytes([8, *bytes(9)]), ".pseudo_probe, offset 0x0: no record in .pseudo_probe_desc for GUID 8"),
    (DESCRIPTOR, (GUID + b"\x00\x01\x01") * 1100, "inline depth above the limit of 1024"),
], ids=range(8))
def test_corrupt_probes_are_rejected(bm, get_execution, tmp_path, descriptors, probes, expected):
    execution, program = get_execution(*PROBES), tmp_path / "app"
    (tmp_path / "descriptors").write_bytes(descriptors)
    (tmp_path / "probes").write_bytes(probes)
    shutil.copy(execution.program, program)
    run_command("llvm-objcopy-22", "--update-section=.pseudo_probe_desc=descriptors",
                "--update-section=.pseudo_probe=probes", program, cwd=tmp_path)
    message = bm("convert", execution.stacks, "-b", program, "-f", "llvm", "-o", "-", status=1).stderr
    assert f"{program}: section .pseudo_probe" in message and expected in message


@pytest.mark.parametrize("build, cause", [(INLINED_PROBES, "pseudo probes"), (INLINED_FS, "flow-sensitive")])
def test_gcov_rejects_probes_and_flow_sensitive_discriminators(bm, get_execution, build, cause):
    execution = get_execution(*build)
    assert cause in bm("convert", execution.stacks, "-b", execution.program, "-f", "gcov", "-o", "-", status=1).stderr
