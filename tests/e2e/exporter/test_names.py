"""Checks that the function names in exported profiles match the names that GCC and clang look up."""

import re
from collections import Counter
from types import SimpleNamespace

import pytest

from support import afdo_reader, single_step
from support.single_step import run_command
from support.source_profiles import LLD, PROFILING_FLAG, PROGRAMS, read_profile

pytestmark = pytest.mark.slow

SOURCE = PROGRAMS / "named.cpp"


@pytest.fixture(scope="module")
def gcc_16(require_tool):
    if int(run_command(require_tool("g++"), "-dumpversion").split(".")[0]) < 16:
        pytest.skip("GCC reports the counts that it discards from version 16 on")
    return require_tool("g++")


def write_profile(bm, stepper, command, source, directory, format_name, *link_flags):
    run_command(*command, *link_flags, source, "-o", directory / "app")
    execution = single_step.trace_program(stepper, directory / "app")
    bm("convert", execution.stacks, "-b", execution.program, "-f", format_name, "-o", directory / "profile")
    return directory / "profile"


def sum_numbers(pattern, text):
    return sum(map(int, re.findall(pattern, text, re.M)))


@pytest.fixture(scope="module")
def gcc_build(bm, gcc_16, stepper, tmp_path_factory):
    directory, command = tmp_path_factory.mktemp("gcc"), [gcc_16, "-std=c++23", "-O2", "-g"]
    profile = write_profile(bm, stepper, command, SOURCE, directory, "gcov")
    run_command(*command, "-fauto-profile=profile", "-fdump-ipa-afdo_offline-details=matching",
                "-fdump-tree-fixup_cfg3=annotation", "-S", SOURCE, cwd=directory)
    return SimpleNamespace(profile=afdo_reader.Profile(profile.read_bytes()),
                           matching=(directory / "matching").read_text(),
                           annotation=(directory / "annotation").read_text())


def test_gcc_discards_under_1_percent_of_counts_for_unknown_names(gcc_build):
    """GCC's dump lists matched counts and counts with unmatched lines. The remainder has unknown function names."""
    total = sum(gcc_build.profile.get_table("lines").values())
    matched_count = sum_numbers(r"^ +[\d.]+: (\d+)", gcc_build.matching)
    unmatched_lines = sum_numbers(r"^Removing unmatched count [\d.]+:(\d+)", gcc_build.matching)
    discarded_fraction = (total - matched_count - unmatched_lines) / total
    print(f"counts discarded for unknown names: {discarded_fraction:.2%}")
    assert 0 <= discarded_fraction < 0.01 and matched_count > 0.8 * total


def test_gcc_matches_each_inlined_constructor_variant(gcc_build):
    names = {name for function in gcc_build.profile.functions.values() for _, name in function.inlined}
    assert {"_ZN7InlinedC2Ev", "_ZN7InlinedD2Ev", "_ZN7C4ED4EvIP7InlinedEC2IiEET_S1_", "_ZN6TaggedB3tagC2B5otherEv",
            "_ZN10InheritingCI24BaseEi", "_ZN4LeftC1Ev", "_ZN4LeftD1Ev", "_ZN10InheritingD0Ev"} <= names
    assert re.findall(r"^Offlining mismatched inline .*|^Removing external .*", gcc_build.matching, re.M) == []


@pytest.mark.parametrize("name", ["_ZN4Left5visitEv", "_ZN7Diamond5visitEv", "_ZN7DiamondD0Ev", "_ZL6clonediPKi",
                                  "_Z8generateP18_Z8generatei.Frame.actor", "_ZN12_GLOBAL__N_16HiddenD2Ev",
                                  "_ZZ14call_functionsiENKUlT_E_clIlEEDaS_", "unmangled"])
def test_gcc_marks_function_as_executed(gcc_build, name):
    """The first three functions execute only as copies inlined into their thunks."""
    heading = re.search(rf"^;; Function .* \({re.escape(name)}[,.].*", gcc_build.annotation, re.M)[0]
    assert "unlikely" not in heading
    assert sum_numbers(rf"^{re.escape(name)} total:(\d+) head:", gcc_build.matching) > 0


@pytest.fixture(scope="module")
def clang_build(bm, require_tool, stepper, tmp_path_factory):
    directory = tmp_path_factory.mktemp("clang")
    command = [require_tool("clang++-22"), "-std=c++23", "-O2", "-g", PROFILING_FLAG, "-funique-internal-linkage-names"]
    profile = write_profile(bm, stepper, command, SOURCE, directory, "llvm")
    run_command(*command, "-fprofile-sample-use=profile", "-fsave-optimization-record",
                "-foptimization-record-file=remarks", "-foptimization-record-passes=sample-profile", "-mllvm",
                "-print-before=sample-profile", "-mllvm", "-ir-dump-directory=dumps", "-S", SOURCE, cwd=directory)
    (module,) = (directory / "dumps").iterdir()
    return SimpleNamespace(counts=read_profile(profile.read_text()), module=module.read_text(),
                           remarks=(directory / "remarks").read_text())


def test_clang_discards_under_1_percent_of_counts_for_unknown_names(clang_build):
    """clang discards a count if a name on its inline stack is not in the IR module at the sample-profile pass."""
    known_names = set(re.findall(r'^define .*?@"?([^"(]+)"?\(', clang_build.module, re.M))
    known_names |= set(re.findall(r'distinct !DISubprogram\(.*?linkageName: "(.*?)"', clang_build.module))
    lines = Counter()
    for key, count in clang_build.counts.items():
        if re.fullmatch(r"[\d.]+", key[-1]):
            lines[key[:-1]] += count
    discarded_count = sum(count for stack, count in lines.items() if not {frame.split()[-1]
                                                                          for frame in stack} <= known_names)
    discarded_fraction = discarded_count / sum(lines.values())
    print(f"counts discarded for unknown names: {discarded_fraction:.2%}")
    assert discarded_fraction < 0.01


@pytest.mark.parametrize("name", ["_Z8generatei", "_ZL16generate_locallyi"])
def test_clang_applies_counts_to_coroutine_body(clang_build, name):
    applied = [int(count) for count in re.findall(
        rf"^Function: +{name}\S*\nArgs:\n.*Applied.*\n.*NumSamples: +'(\d+)'", clang_build.remarks, re.M)]
    (head,) = (count for key, count in clang_build.counts.items() if key[0].startswith(name) and key[1:] == ("head",))
    assert max(applied) > 20 * head > 0, "each call runs 48 iterations, and the head count must exclude resumptions"


ICF_SOURCE = "#include <signal.h>\nvolatile int sink;\n" + "".join(f"""
    {linkage} __attribute__((noinline)) void {name}(int count) {{
        for (int i = 0; i < count; i++)
            if (i % 16 == 0)
                sink = sink * 3;
            else
                sink = sink + i;
    }}""" for name, linkage in [("first", ""), ("second", ""), ("third", "static")]) + """
    int main(void) {
        raise(SIGTRAP);
        for (int i = 0; i < 10; i++) { first(64 + (sink & 1)); second(64 + (sink & 1)); third(64 + (sink & 1)); }
        raise(SIGTRAP);
    }"""
ICF_FLAGS = {"lld": ["-fuse-ld=lld", "-Wl,--icf=all"], "gold": ["-fuse-ld=gold", "-Wl,--icf=all"]}


def count_addresses(require_tool, program):
    return len(set(re.findall(r"^(\w+) [tT] (?:first|second|third)$", run_command(require_tool("nm"), program), re.M)))


@pytest.mark.parametrize("linker", ICF_FLAGS)
def test_gcc_applies_counts_to_each_folded_function(bm, gcc_16, require_tool, stepper, tmp_path, linker):
    require_tool(f"ld.{linker}")
    (tmp_path / "app.c").write_text(ICF_SOURCE)
    command = [gcc_16, "-x", "c", "-O2", "-g", "-ffunction-sections"]
    write_profile(bm, stepper, command, tmp_path / "app.c", tmp_path, "gcov", *ICF_FLAGS[linker])
    assert count_addresses(require_tool, tmp_path / "app") < 3
    run_command(*command, "-fauto-profile=profile", "-fdump-ipa-afdo-details=dump", "-S", "app.c", cwd=tmp_path)
    for name in ("first", "second", "third"):
        annotation = re.search(rf"Annotating BB profile of {name}/(.*?)(?=Annotating BB|\Z)",
                               (tmp_path / "dump").read_text(), re.S)[1]
        counts = [int(count) for count in re.findall(r"Annotated bb \d+ with count (\d+)", annotation)]
        assert max(counts) > 500, name


@pytest.mark.parametrize("linker", ICF_FLAGS)
def test_clang_applies_counts_to_each_folded_function(bm, require_tool, stepper, tmp_path, linker):
    require_tool("ld.lld-22" if linker == "lld" else "ld.gold")
    (tmp_path / "app.c").write_text(ICF_SOURCE)
    command = [require_tool("clang-22"), "-O2", "-g", PROFILING_FLAG, "-ffunction-sections"]
    write_profile(bm, stepper, command, tmp_path / "app.c", tmp_path, "llvm", *ICF_FLAGS[linker],
                  *([LLD] if linker == "lld" else []))
    assert count_addresses(require_tool, tmp_path / "app") < 3
    run_command(*command, "-fprofile-sample-use=profile", "-fsave-optimization-record",
                "-foptimization-record-file=remarks", "-S", "app.c", cwd=tmp_path)
    applied = re.findall(r"^Function: +(\w+)\nArgs:\n.*Applied.*\n.*NumSamples: +'\d{3,}'",
                         (tmp_path / "remarks").read_text(), re.M)
    assert {"first", "second", "third"} <= set(applied)


def test_clang_applies_no_counts_of_function_to_its_openmp_region(bm, require_tool, stepper, tmp_path):
    """A stub OpenMP runtime runs the region on the calling thread."""
    (tmp_path / "app.c").write_text("""#include <signal.h>
        volatile int sink;
        __attribute__((noinline)) void outer(void) {
            sink = 0;
            #pragma omp parallel
            for (int i = 0; i < 100; i++)
                sink = sink * 5 + 1;
        }
        int main(void) { raise(SIGTRAP); for (int i = 0; i < 10; i++) outer(); raise(SIGTRAP); }
        """)
    (tmp_path / "runtime.c").write_text(
        "void __kmpc_fork_call(void *l, int n, void (*region)(int *, int *)) { region(&n, &n); }")
    command = [require_tool("clang-22"), "-O2", "-g", PROFILING_FLAG]
    run_command(*command, "-fopenmp", "-c", "app.c", cwd=tmp_path)
    profile = write_profile(bm, stepper, command, tmp_path / "runtime.c", tmp_path, "llvm", tmp_path / "app.o")
    run_command(*command, "-fopenmp", "-fprofile-sample-use=profile", "-fsave-optimization-record",
                "-foptimization-record-file=remarks", "-S", "app.c", cwd=tmp_path)
    assert ("outer.omp_outlined",) in read_profile(profile.read_text())
    assert set(re.findall(r"^Function: +(\S+)\nArgs:\n.*Applied", (tmp_path / "remarks").read_text(), re.M)) == {"main"}


def test_clang_coroutine_inlined_into_caller_keeps_its_name(bm, require_tool, stepper, tmp_path):
    """clang elides the coroutine frame allocation, and then inlines the resume function."""
    (tmp_path / "app.cpp").write_text("""#include <coroutine>
        #include <csignal>
        volatile int sink;
        struct Task {
            struct promise_type {
                Task get_return_object() { return { std::coroutine_handle<promise_type>::from_promise(*this) }; }
                std::suspend_always initial_suspend() { return {}; }
                std::suspend_always final_suspend() noexcept { return {}; }
                void return_void() {}
                void unhandled_exception() {}
            };
            std::coroutine_handle<promise_type> handle;
        };
        inline Task work() {
            for (int i = 0; i < 100 + (sink & 1); i++)
                sink = sink * 5 + 1;
            co_return;
        }
        int main() {
            raise(SIGTRAP);
            for (int i = 0; i < 10; i++) { Task task = work(); task.handle.resume(); task.handle.destroy(); }
            raise(SIGTRAP);
        }
        """)
    command = [require_tool("clang++-22"), "-std=c++23", "-O2", "-g", PROFILING_FLAG]
    counts = read_profile(write_profile(bm, stepper, command, tmp_path / "app.cpp", tmp_path, "llvm").read_text())
    assert "_Z4workv.resume" not in run_command(require_tool("nm"), tmp_path / "app")
    assert max(count for key, count in counts.items() if key[0] == "_Z4workv" and key[-1].startswith("2")) > 1000
