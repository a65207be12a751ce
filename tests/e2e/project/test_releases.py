"""Runs the commands of docs/releases.md through three releases of programs/releases.c, with each optimizer."""

import re
import shutil

import pytest

from support import doc_examples, single_step
from support.elf_builder import read_binary
from support.paths import PROGRAMS
from support.single_step import run_command

pytestmark = pytest.mark.plain

PAGE = "releases.md"
ORDER_COUNT = 3_000_000
# These have a profile from release 1 and an error path that never runs. Each is edited or renamed in a later release.
CHANGED_FUNCTIONS = {"process_order", "parse_order", "compute_digest", "update_stock"}
# Adds diagnostics to the page's compiler commands, without changing the generated code.
COMPILER_WRAPPERS = """
gcc() { command gcc "$@" -Wl,-Map=link.map -fdump-tree-optimized=gcc.dump; }
clang-22() { command clang-22 "$@" -Wl,-Map=link.map -Rpass-analysis=sample-profile; }
"""


@pytest.fixture(autouse=True)
def require_environment(bm, sampling_privileges, require_tool):
    if bm.is_sanitized:
        pytest.skip("the release loop runs only without sanitizers")
    for name in "gcc", "clang-22", "llvm-bolt-22", "llvm-profgen-22":
        require_tool(name)


def write_release(parent_directory, release):
    """Creates a directory with the source of `release` as app.c, and returns it."""
    directory = parent_directory / f"release{release}"
    directory.mkdir()
    run_command("gcc", "-E", "-P", f"-DRELEASE={release}", PROGRAMS / "releases.c", "-o", directory / "app.c")
    return directory


def run_section(bm, optimizer, directory, heading):
    """Runs the section `heading` in `directory` with the recipe of `optimizer`. Shared files are in its parent."""
    previous_profile = "../app.prof" if (directory.parent / "app.prof").exists() else ""
    variables = f"STORE=../store WORKLOAD={ORDER_COUNT} PREVIOUS_PROFILE={previous_profile}"
    recipe = doc_examples.extract_commands(PAGE, optimizer)
    return doc_examples.run_commands(bm, PAGE, directory, heading, prelude=variables + COMPILER_WRAPPERS + recipe)


def read_functions(program):
    """Returns (source name, address range, whether it is a cold fragment) for each function symbol of `program`."""
    symbols = re.findall(r"^(\w+) (\w+) [tT] (\w+)(.*)", run_command("nm", "--demangle", "--print-size", program), re.M)
    return [(name, range(int(address, 16), int(address, 16) + int(size, 16)), ".cold" in suffix)
            for address, size, name, suffix in symbols]


def read_section_ranges(directory, prefix):
    """Returns the address ranges of the input sections that start with `prefix` in the map file of GNU ld."""
    sections = re.findall(rf"^ {re.escape(prefix)}\S*\s+(0x\w+) +(0x\w+)", (directory / "link.map").read_text(), re.M)
    return [range(int(address, 16), int(address, 16) + int(size, 16)) for address, size in sections]


def measure_cold_share(stepper, program):
    """Single-steps `program`, and returns the share of its executed bytes in cold fragments and sections."""
    cold_ranges = [addresses for _, addresses, is_cold in read_functions(program) if is_cold]
    cold_ranges += read_section_ranges(program.parent, ".text.unlikely")
    execution = single_step.trace_program(stepper, program, "50", "trace")
    mappings = [mapping for mapping in execution.maps if mapping[3] == str(program)]
    (start, _, offset, _), segment = mappings[0], read_binary(program).text[0]
    bias = start - offset - (segment.address - segment.offset)
    executed_ranges = [range(previous[1] - bias, branch[0] - bias + 1)
                       for previous, branch in zip(execution.branches, execution.branches[1:])
                       if any(0 <= branch[0] - address < length for address, length, _, _ in mappings)]
    cold_size = sum(len(executed) for executed in executed_ranges if any(executed.start in r for r in cold_ranges))
    return cold_size / sum(map(len, executed_ranges))


def get_split_functions(directory, _):
    return {name for name, _, is_cold in read_functions(directory / "app.opt") if is_cold}


def get_bolt_functions(directory, messages):
    """Returns the functions that BOLT split, and asserts that it discarded no counts as stale."""
    assert int(re.search(r"applied the profile to (\d+) of", messages)[1]) > len(CHANGED_FUNCTIONS)
    assert "discarded" not in messages
    return get_split_functions(directory, messages)


def get_clang_functions(directory, messages):
    """Returns the functions in .text.hot, and asserts that clang applied no counts to parse_order's last error path."""
    lines = (directory / "app.c").read_text().splitlines()
    # The last remark for a line is from the build of app.opt.
    counts = {lines[int(line_number) - 1].strip(): int(count)
              for line_number, count in re.findall(r"app\.c:(\d+):\d+: remark: Applied (\d+) samples", messages)}
    assert counts['report_error("quantity", quantity);'] == 0 and counts["if (quantity > max_quantity) {"] > 0
    hot_ranges = read_section_ranges(directory, ".text.hot")
    return {name for name, addresses, _ in read_functions(directory / "app.opt")
            if any(addresses.start in hot_range for hot_range in hot_ranges)}


def get_gcc_functions(directory, _):
    return set(re.findall(r"^;; Function (\w+).* \(hot\)$", (directory / "gcc.dump").read_text(), re.M))


@pytest.mark.parametrize("optimizer, get_optimized_functions", [
    pytest.param("BOLT", get_bolt_functions, id="BOLT"),
    pytest.param("Propeller", get_split_functions, id="Propeller"),
    pytest.param("clang", get_clang_functions, id="clang"),
    pytest.param("GCC", get_gcc_functions, id="GCC"),
])
def test_profile_of_deployed_release_optimizes_next_release(bm, stepper, tmp_path, optimizer, get_optimized_functions):
    for release in 1, 2, 3:
        directory = write_release(tmp_path, release)
        result = run_section(bm, optimizer, directory, "The first release" if release == 1 else "Every later release")
        assert measure_cold_share(stepper, directory / "app.opt") < 0.01, f"release {release}"
        if release > 1:
            assert f"/release{release - 1}/app.opt" in result.stdout and "skipped" not in result.stderr
            assert get_optimized_functions(directory, result.stderr) >= CHANGED_FUNCTIONS, f"release {release}"

        run_command("gcc", "-O1", "app.c", "-o", "reference", cwd=directory)
        expected_output = run_command(directory / "reference", ORDER_COUNT)
        assert run_section(bm, optimizer, directory, "Deploy and collect").stdout == expected_output

        # The next release has only the store and clang's previous profile.
        if (directory / "app.prof").exists():
            shutil.copy(directory / "app.prof", tmp_path)
        shutil.rmtree(directory)


def test_gate_stops_release_whose_hot_code_is_rewritten(bm, tmp_path):
    directory = write_release(tmp_path, 1)
    run_section(bm, "GCC", directory, "The first release")
    run_section(bm, "GCC", directory, "Deploy and collect")
    directory = write_release(tmp_path, 2)
    source = (directory / "app.c").read_text()
    # Remove the loops that have over a third of the taken branches.
    (directory / "app.c").write_text(re.sub(r"for \(; (text|key);.*\)", "if (0)", source))
    with pytest.raises(AssertionError, match="below the minimum of 80%"):
        run_section(bm, "GCC", directory, "Every later release")
    assert not (directory / "app.opt").exists()


@pytest.mark.parametrize("page, heading, optimized_name, format_name", [
    ("gcc.md", "From first build to optimized binary", "app-optimized", "gcov"),
    ("llvm.md", "From first build to optimized binary", "app.opt", "llvm"),
    ("llvm.md", "Through llvm-profgen", "app.opt", "llvm-unsymbolized"),
])
def test_output_of_compiler_recipe_can_be_profiled(bm, tmp_path, page, heading, optimized_name, format_name):
    directory = write_release(tmp_path, 1)
    source = (directory / "app.c").read_text()
    (directory / "app.c").write_text(source.replace("strtoul(argv[1], 0, 10)", str(ORDER_COUNT)))
    doc_examples.run_commands(bm, page, directory, heading)
    bm("record", "-o", "next.bmprof", "--", f"./{optimized_name}", cwd=directory)
    for options in ["-b", optimized_name], ["-b", optimized_name, "--target", "app"]:
        result = bm("convert", "next.bmprof", *options, "-f", format_name, "-o", "next.out", cwd=directory)
        assert (directory / "next.out").stat().st_size and "build ID" not in result.stderr
        if format_name != "llvm-unsymbolized":
            assert b"parse_order" in (directory / "next.out").read_bytes()
