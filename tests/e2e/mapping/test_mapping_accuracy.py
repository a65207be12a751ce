"""Maps the complete trace of one build to another, and compares the result with the trace of that build."""

import random
import re
import shutil
from collections import Counter

import pytest

from exporter.bolt_tools import LLD, run_llvm_bolt
from support import program_generator
from support.single_step import run_command
from traced_builds import (AARCH64, BLOCK_MAP, CLANG, SOURCE, assert_counts_are_similar, compute_overlap,
                           count_executions, read_counts, read_mapped_counts, read_own_counts)

TOOLCHAINS = {"clang": CLANG, "clang-debug": (*CLANG, "-g"), "gcc": ("g++", "-no-pie", "-fno-pie"), "aarch64": AARCH64}
# The flags of the profiled build and of the target, and the minimum overlap.
CHANGES = {
    "edited": ([], ["-DEDITED"], 0.95),
    "reverted": (["-DEDITED"], [], 0.95),
    "renamed": ([], ["-DRENAMED"], 0.99),
    "renamed-edited": ([], ["-DRENAMED", "-DEDITED"], 0.95),
    "retyped-edited": ([], ["-DRETYPED", "-DEDITED"], 0.95),
    "inlined": (["-fno-inline"], [], 0.85),
    "outlined": ([], ["-fno-inline"], 0.85),
    "loop-inlined": ([], ["-DINLINED"], 0.95),
    "loop-outlined": (["-DINLINED"], [], 0.95),
}


def assert_mapping_is_accurate(bm, old, new, min_overlap):
    assert_counts_are_similar(read_mapped_counts(bm, old, new), read_own_counts(bm, new), min_overlap)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("toolchain", TOOLCHAINS)
@pytest.mark.plain
def test_changed_source(bm, builds, toolchain, change):
    old_flags, new_flags, min_overlap = CHANGES[change]
    assert_mapping_is_accurate(bm, builds.compile(*TOOLCHAINS[toolchain], *old_flags),
                               builds.compile(*TOOLCHAINS[toolchain], *new_flags), min_overlap)


@pytest.mark.parametrize("toolchain", ["clang-debug", "aarch64"])
def test_all_changes_at_once(bm, builds, toolchain):
    old = builds.compile(*TOOLCHAINS[toolchain], "-DTHROWS", "-fno-inline")
    new = builds.compile(*TOOLCHAINS[toolchain], "-DTHROWS", "-DEDITED", "-DRENAMED", "-DRETYPED", "-DINLINED")
    assert_mapping_is_accurate(bm, old, new, 0.85)


@pytest.mark.parametrize("old_toolchain, new_toolchain", [
    (("clang++-19", LLD), CLANG), (("g++-12",), ("g++",)), (("clang++-19", *AARCH64[1:]), AARCH64),
    ((*CLANG, "-no-pie", "-fno-pie"), CLANG)], ids=["clang", "gcc", "aarch64", "pie"])
@pytest.mark.plain
def test_other_compiler_release_or_code_model(bm, builds, old_toolchain, new_toolchain):
    assert_mapping_is_accurate(bm, builds.compile(*old_toolchain), builds.compile(*new_toolchain), 0.9)


@pytest.mark.plain
def test_other_source_path_with_unique_names(bm, builds, tmp_path):
    flags = (*CLANG, "-funique-internal-linkage-names")
    old = builds.compile(*flags)
    new = builds.compile(*flags, "-DEDITED", source=shutil.copy(SOURCE, tmp_path))
    assert not any("__uniq" in name for name in old.symbols.keys() & new.symbols.keys())
    assert_mapping_is_accurate(bm, old, new, 0.95)


@pytest.mark.parametrize("toolchain", ["clang", "gcc", "aarch64"])
@pytest.mark.plain
def test_landing_pads_and_cold_fragments_keep_counts(bm, builds, toolchain):
    old, new = (builds.compile(*TOOLCHAINS[toolchain], "-DTHROWS", *flags) for flags in ([], ["-DEDITED"]))
    mapped, expected = read_mapped_counts(bm, old, new), read_own_counts(bm, new)
    assert toolchain != "gcc" or any(name.endswith(".cold") for name in new.symbols)
    assert_counts_are_similar(mapped, expected, 0.95)
    mapped_counts = count_executions(mapped)
    for name, addresses in new.symbols.items():
        if "run_round" in name:
            assert not [source for source, _ in expected.branches if source in addresses and not mapped_counts[source]]


@pytest.mark.parametrize("toolchain", ["clang", "gcc", "aarch64"])
@pytest.mark.plain
def test_stripped_profiled_binary(bm, builds, require_tool, toolchain, tmp_path):
    old, new = builds.compile(*TOOLCHAINS[toolchain]), builds.compile(*TOOLCHAINS[toolchain], "-DEDITED")
    run_command(require_tool("llvm-strip-22"), old.program, "-o", tmp_path / "stripped")
    mapped = read_counts(bm, old.stacks, "-b", tmp_path / "stripped", "--target", new.program)
    assert_counts_are_similar(mapped, read_own_counts(bm, new), 0.9)


@pytest.mark.parametrize("toolchain", TOOLCHAINS)
@pytest.mark.plain
def test_new_code_is_not_cold(bm, builds, toolchain):
    old, new = builds.compile(*TOOLCHAINS[toolchain]), builds.compile(*TOOLCHAINS[toolchain], "-DEXTENDED")
    mapped, expected = (count_executions(profile) for profile in
                        (read_mapped_counts(bm, old, new), read_own_counts(bm, new)))
    # Optimizers treat a function without any count as unknown.
    cold_count = sum(expected[address] for addresses in new.symbols.values() if any(map(mapped.get, addresses))
                     for address in addresses if not mapped[address])
    assert cold_count < 0.002 * expected.total()
    assert mapped[new.find_symbol("classify_value").start] > 200


def test_indirect_calls_keep_their_targets(bm, old, edited):
    """The caller is edited, and the callees are not."""
    def count_calls(profile):
        entries = [edited.find_symbol(name).start for name in ("add_offset", "scale_value")]
        return [sum(count for (source, target), count in profile.branches.items()
                    if target == entry and source in edited.find_symbol("run_round")) for entry in entries]
    assert count_calls(read_mapped_counts(bm, old, edited)) == pytest.approx(count_calls(read_own_counts(bm, edited)),
                                                                             rel=0.1)


@pytest.mark.parametrize("toolchain", ["clang", "aarch64"])
@pytest.mark.plain
def test_ip_samples_stay_in_their_functions(bm, builds, toolchain):
    old, new = builds.compile(*TOOLCHAINS[toolchain]), builds.compile(*TOOLCHAINS[toolchain], "-DEDITED")

    def sum_by_function(*arguments):
        samples = read_counts(bm, *arguments).ips
        return Counter({name: sum(samples[address] for address in addresses)
                        for name, addresses in new.symbols.items()})
    assert compute_overlap(sum_by_function(old.ips, "-b", old.program, "--target", new.program),
                           sum_by_function(new.ips, "-b", new.program)) > 0.9


@pytest.mark.parametrize("note_flags", [["--enable-bat"], []], ids=["note", "no-note"])
@pytest.mark.parametrize("toolchain", ["clang", "gcc", "aarch64"])
@pytest.mark.plain
def test_profile_of_bolt_output(bm, builds, require_tool, toolchain, note_flags, tmp_path):
    old, new = (builds.compile(*TOOLCHAINS[toolchain], "-Wl,-q", *flags) for flags in ([], ["-DEDITED"]))
    optimized = builds.create_empty()
    bm("convert", old.stacks, "-b", old.program, "-o", tmp_path / "old.fdata")
    run_llvm_bolt(require_tool, 22, old.program, tmp_path / "old.fdata", "-reorder-blocks=ext-tsp", "-split-functions",
                  "-reorder-functions=cdsort", "-split-all-cold", *note_flags, output=optimized.program)
    assert_mapping_is_accurate(bm, optimized, old, 0.95)
    assert_mapping_is_accurate(bm, optimized, new, 0.9)


def compile_with_layout(builds, stem, *flags):
    return builds.compile(*flags, f"-fbasic-block-sections=list={stem}.cc.txt",
                          f"-Wl,--symbol-ordering-file={stem}.ld.txt,--no-warn-symbol-ordering")


@pytest.mark.parametrize("toolchain", ["clang", "aarch64"])
@pytest.mark.plain
def test_propeller_layout_through_three_releases(bm, builds, toolchain, tmp_path):
    """Each release is laid out from the profile of the previous optimized one."""
    common_flags = (*TOOLCHAINS[toolchain], *BLOCK_MAP, "-funique-internal-linkage-names")
    profiled = builds.compile(*common_flags)
    for index, flags in enumerate((["-DEDITED"], ["-DEXTENDED", "-DRENAMED"])):
        target, stem = builds.compile(*common_flags, *flags), tmp_path / f"layout{index}"
        bm("convert", profiled.stacks, "-b", profiled.program, "--target", target.program, "-f", "propeller-layout",
           "-o", stem)
        profiled = compile_with_layout(builds, stem, *common_flags, *flags)
        counts = count_executions(read_own_counts(bm, profiled))
        cold_ranges = [addresses for name, addresses in profiled.symbols.items() if name.endswith(".cold")]
        assert cold_ranges or index
        assert sum(counts[address] for addresses in cold_ranges for address in addresses) < 0.01 * counts.total()
        assert_mapping_is_accurate(bm, profiled, target, 0.95)


@pytest.mark.plain
def test_clang_annotates_renamed_functions(bm, builds, require_tool, tmp_path):
    flags = ("-g", "-fdebug-info-for-profiling")
    old, new = builds.compile(*CLANG, *flags), builds.compile(*CLANG, *flags, "-DRENAMED", "-DEDITED")

    def read_entry_counts(*arguments):
        bm("convert", *arguments, "-o", tmp_path / "app.prof")
        module = run_command(require_tool("clang++-22"), "-O2", *flags, "-DRENAMED", "-DEDITED", SOURCE, "-S",
                             "-emit-llvm", f"-fprofile-sample-use={tmp_path / 'app.prof'}", "-o", "-")
        counts = dict(re.findall(r'^(!\d+) = !{!"function_entry_count", i64 (-?\d+)', module, re.M))
        return {name: int(counts[node])
                for name, node in re.findall(r"^define .*@(\w+)\(.* !prof (!\d+)", module, re.M)}
    mapped = read_entry_counts(old.stacks, "--target", new.program)
    expected = read_entry_counts(new.stacks, "-b", new.program)
    for name in ("_Z17categorize_numberm", "_Z17interpret_programm", "_Z9run_roundm"):
        assert mapped[name] == pytest.approx(expected[name], rel=0.2) and mapped[name] > 50


@pytest.mark.parametrize("format_name", ["bolt-fdata", "bolt-yaml"])
@pytest.mark.parametrize("toolchain", ["clang", "gcc", "aarch64"])
@pytest.mark.plain
def test_bolt_accepts_mapped_profile(bm, builds, require_tool, toolchain, format_name, tmp_path):
    old, new = (builds.compile(*TOOLCHAINS[toolchain], "-Wl,-q", *flags) for flags in ([], ["-DEDITED"]))
    bm("convert", old.stacks, "--target", new.program, "-f", format_name, "-o", tmp_path / "mapped")
    bm("convert", new.stacks, "-b", new.program, "-f", format_name, "-o", tmp_path / "own")
    function_count, stale_count = run_llvm_bolt(require_tool, 22, new.program, tmp_path / "mapped")
    own_function_count, own_stale_count = run_llvm_bolt(require_tool, 22, new.program, tmp_path / "own")
    assert function_count >= own_function_count > 5 and stale_count <= own_stale_count


GENERATED_MAIN = """
#include <signal.h>
#include <stdlib.h>
int main(void) {
    unsigned long sum = 0;
    if (getenv("TRAPS")) raise(SIGTRAP);
    for (int i = 0; i < 40; i++) { %s }
    if (getenv("TRAPS")) raise(SIGTRAP);
    return 0;
}
"""


def generate_program(seed, function_count=12):
    functions = program_generator.generate_source(function_count, seed).partition("static void invoke_syscall")[0]
    return functions + GENERATED_MAIN % " ".join(f"sum += f{index}(sum);" for index in range(function_count))


def apply_random_edits(text, rng):
    """Edits a tenth of the stores and renames two functions. No edit changes the sequence of random numbers."""
    def edit_store(match):
        if rng.random() > 0.1:
            return match[0]
        return rng.choice([f"sink = x *= {rng.randrange(999) | 1};", f"{match[0]} sink = x ^ {rng.randrange(999)};",
                           f"if (sink == {rng.getrandbits(60)}) {{ sink = 1; return 0; }} {match[0]}", "sink = x;"])
    text = re.sub(r"sink = x \*= \d+;", edit_store, text)
    for index in rng.sample(range(12), 2):
        text = re.sub(rf"\bf{index}\b", f"renamed{index}", text)
    return text


@pytest.mark.parametrize("seed", range(1, 7))
@pytest.mark.plain
def test_generated_program_with_random_edits(bm, builds, seed):
    toolchain = [("clang-22", LLD), ("gcc",), ("clang-22", *AARCH64[1:])][seed % 3]
    text = generate_program(seed)
    old, new = (builds.compile_text(release, *toolchain) for release in
                (text, apply_random_edits(text, random.Random(seed))))
    assert_mapping_is_accurate(bm, old, new, 0.9)
