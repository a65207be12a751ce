"""Go binaries: .gopclntab against their DWARF and symbols, call weights, damaged tables, and docs/go.md."""

import functools
import random
import re
import shlex
import shutil
import struct
from collections import Counter

import pytest

from pprof.pprof_tools import (GO_ENVIRONMENT, GO_SOURCE_DIRECTORY, Profile, find_go, run_go, symbolize_stacks,
                               trace_go_program, trace_stacks, write_stack_recording)
from support import doc_examples
from support import perf_data_builder as pd
from support.sample_recordings import EVENT, PID
from support.single_step import run_command

pytestmark = pytest.mark.slow

SOURCE_LINES = (GO_SOURCE_DIRECTORY / "main.go").read_text().splitlines()
EXTERNAL_PIE = "-buildmode=pie -linkmode=external"
LINKER_FLAGS = {"internal": "", "pie": "-buildmode=pie", "external": "-linkmode=external",
                "external-pie": EXTERNAL_PIE, "lld-pie": f"{EXTERNAL_PIE} -extldflags=-fuse-ld=lld"}
# A shell function that applies default.pgo only to the main package, because each profile would recompile the runtime.
# The name of the copy makes the profile part of the key in Go's build cache.
MAIN_PACKAGE_PGO = """go() {
    profile=$PWD/$(md5sum <default.pgo | cut -c 1-32).pgo
    cp default.pgo "$profile"
    command go "$@" -pgo=off "-gcflags=-m -pgoprofile=$profile"
}"""
HEADER_RECORDS_OFFSET = 64
MODULE_FUNCTION_DATA_OFFSET = 320


def get_line_offset(function, call):
    """Returns the distance in main.go from the line that contains `function` to the next that contains `call`."""
    start = next(index for index, line in enumerate(SOURCE_LINES) if re.match(f"func .*{function}", line))
    return next(offset for offset, line in enumerate(SOURCE_LINES[start:]) if call in line)


# In all_branches: 25 times 2 rounds of 18 rectangles and 2 circles.
EXPECTED_CALLS = {
    ("main.hashShapes", get_line_offset("hashShapes", "mix("), "main.mix"): 1000,
    ("main.hashShapes", get_line_offset("hashShapes", "item.area()"), "main.rectangle.area"): 900,
    ("main.hashShapes", get_line_offset("hashShapes", "item.area()"), "main.circle.area"): 100,
    ("main.circle.area", 1, "main.scale"): 100,
    ("main.rectangle.area", 1, "main.scale"): 900,
    ("main.scale", 1, "main.clamp"): 1000,
    ("main.hashRounds", get_line_offset("hashRounds", "hashShapes("), "main.hashShapes"): 50,
    ("main.main", get_line_offset("main", "hashRounds("), "main.hashRounds"): 25,
}


def get_expected_weight(count):
    return 1e9 * (count / max(EXPECTED_CALLS.values())) ** 1.5


def find_section(program, name):
    """Returns the byte range of a section in the file `program`."""
    sections = run_command("readelf", "-SW", program)
    offset, size = re.search(rf" {re.escape(name)} +\w+ +\w+ (\w+) (\w+)", sections).groups()
    return range(int(offset, 16), int(offset, 16) + int(size, 16))


def read_compiler_calls(profile, directory):
    """Returns the weights by (caller, line offset, callee) that the Go compiler derives from the bytes `profile`."""
    (directory / "calls.pprof").write_bytes(profile)
    _, *lines = run_go("tool", "preprofile", "-i", directory / "calls.pprof").splitlines()
    return {(caller, int(numbers.split()[0]), callee): int(numbers.split()[1])
            for caller, callee, numbers in zip(*[iter(lines)] * 3)}


@pytest.fixture(scope="module")
def get_execution(stepper, tmp_path_factory):
    """get_execution(linker) returns the cached result of trace_go_program()."""
    trace_build = functools.cache(lambda flags: trace_go_program(stepper, tmp_path_factory.mktemp("go"), flags))
    return lambda linker="internal": trace_build(LINKER_FLAGS[linker])


@pytest.fixture
def convert_patched(bm, get_execution, tmp_path):
    """convert_patched(patch, *options) converts a copy of the binary after patch(image) has changed its bytes."""
    execution = get_execution()
    original = execution.program.read_bytes()

    def convert_copy(patch, *options, status=1):
        image = bytearray(original)
        patch(image)
        (tmp_path / "app").write_bytes(image)
        return bm("convert", execution.stacks, "-b", tmp_path / "app", "-o", "-", *(options or ("-f", "pprof")),
                  text=False, status=status)
    return convert_copy


@pytest.mark.parametrize("linker", LINKER_FLAGS)
def test_stripped_binary_has_the_stacks_of_its_dwarf(bm, require_tool, get_execution, tmp_path, linker):
    execution = get_execution(linker)
    stacks = trace_stacks(execution)
    recording = write_stack_recording(execution, stacks, tmp_path / "stacks.data")
    profile = Profile(bm.export_profile("pprof", recording, "-b", execution.program))
    expected = Counter()
    for stack, count in symbolize_stacks(require_tool("llvm-symbolizer-22"), execution, stacks,
                                         execution.unstripped).items():
        if stack[0].name.startswith("main.") and "(*" not in stack[0].name:
            expected[tuple(frame for frame in stack if "(*" not in frame.name)] += count
    assert {stack: count for stack, count in profile.stacks["cpu"].items()
            if stack[0].file.endswith("main.go")} == expected
    assert {("main.clamp", "main.scale", method, "main.hashShapes", "main.hashRounds", "main.main")
            for method in ("main.circle.area", "main.rectangle.area")} <= {
        tuple(frame.name for frame in stack) for stack in profile.stacks["cpu"]}
    # Without branches, the compiler reads the samples themselves.
    assert profile.stacks["samples"] == profile.stacks["cpu"]


def test_compiler_gets_the_weight_of_each_call(bm, get_execution, tmp_path):
    execution = get_execution()
    data = bm.export_profile("pprof", execution.all_branches, "-b", execution.program)
    calls = read_compiler_calls(data, tmp_path)
    assert {call: weight for call, weight in calls.items() if call[2].startswith("main.")} == pytest.approx(
        {call: get_expected_weight(count) for call, count in EXPECTED_CALLS.items()}, abs=2)
    profile = Profile(data)
    assert profile.types == ["samples", "cpu"] and profile.default_type == "cpu"
    assert profile.stacks["cpu"].total() == 25


@pytest.mark.parametrize("target_counts", [(5, 3, 2), (4, 4, 3)], ids=["dominant", "spread"])
def test_only_a_dominant_target_is_devirtualized(bm, get_execution, write_perf_data, tmp_path, target_counts):
    execution = get_execution()
    symbols = {name: int(address, 16) for address, name
               in re.findall(r"(\w+) [Tt] (main\..+)", run_command("nm", execution.unstripped))}
    code = run_command("objdump", "--disassemble=main.hashShapes", "--no-show-raw-insn", execution.unstripped)
    source = int(re.search(r"(\w+):\tcall +\*", code)[1], 16)
    targets = ["main.circle.area", "main.rectangle.area", "main.mix"]
    records = [EVENT.encode_mmap(PID, 1, *mapping) for mapping in execution.maps]
    for target, count in zip(targets, target_counts):
        records += [EVENT.encode_sample(PID, 2, symbols[target], [(source, symbols[target])])] * count
    # Without any other call, the profile could be empty.
    records.append(EVENT.encode_sample(PID, 2, symbols["main.mix"], [
        branch for branch in execution.branches if branch[1] == symbols["main.hashRounds"]]))
    calls = read_compiler_calls(bm.export_profile("pprof", write_perf_data(records), "-b", execution.program), tmp_path)
    assert [callee for caller, _, callee in calls if caller == "main.hashShapes"] == (
        targets if target_counts[0] > target_counts[1] else [])


@pytest.mark.parametrize("linker", ["internal", "external-pie"])
def test_stripped_binary_has_the_functions_of_its_symbols(bm, get_execution, tmp_path, linker):
    execution = get_execution(linker)
    # The mappings name the stripped file and have no build ID, so a file of the same name matches them.
    shutil.copy(execution.unstripped, tmp_path / "app")
    stripped, unstripped = (bm("report", execution.stacks, "-b", binary).stdout
                            for binary in (execution.program, tmp_path / "app"))
    assert "main.hashShapes" in stripped and stripped == unstripped
    assert b"main.hashShapes" in bm.export_profile("heatmap", execution.stacks, "-b", execution.program)


def test_profile_maps_between_stripped_binaries(bm, get_execution, tmp_path):
    execution = get_execution()
    source = shutil.copytree(GO_SOURCE_DIRECTORY, tmp_path / "source") / "main.go"
    source.write_text(source.read_text().replace("\tfor _, item", "\thash += len(mode)\n\tfor _, item"))
    run_go("build", "-o", tmp_path / "app", "-ldflags=-s -w", cwd=source.parent)
    calls = read_compiler_calls(bm.export_profile("pprof", execution.all_branches, "-b", execution.program,
                                                  "--target", tmp_path / "app"), tmp_path)
    expected = {(caller, offset + (caller == "main.hashShapes"), callee): get_expected_weight(count)
                for (caller, offset, callee), count in EXPECTED_CALLS.items() if count >= 100}
    assert {call: calls.get(call, 0) for call in expected} == pytest.approx(expected, rel=0.05)


def test_later_layout_of_module_data(get_execution, convert_patched):
    module = find_section(get_execution().program, ".go.module")

    def insert_words(image):
        start = module.start + MODULE_FUNCTION_DATA_OFFSET
        image[start:start + 32] = image[start - 16:start - 8] + bytes(8) + image[start - 8:start + 8]

    assert convert_patched(insert_words, status=0).stdout == convert_patched(lambda _: None, status=0).stdout


@pytest.mark.parametrize("offset, data, message", [
    (0, b"\xf2", "has the unknown version 0xfffffff2"),
    (7, b"\x03", "is damaged: its header is invalid"),
    (8, pd.pack_words(1 << 40), f"is damaged: it cannot hold {1 << 40} functions"),
    (32, pd.pack_words(80), "is damaged: no runtime.moduledata refers to it"),
    (HEADER_RECORDS_OFFSET, pd.pack_words(1 << 40), "is damaged: subtable 4 starts at offset 0x10000000000")])
@pytest.mark.parametrize("format_name", ["pprof", "heatmap"])
def test_invalid_header_is_refused(get_execution, convert_patched, tmp_path, offset, data, message, format_name):
    start = find_section(get_execution().program, ".gopclntab").start + offset
    result = convert_patched(lambda image: struct.pack_into(f"{len(data)}s", image, start, data), "-f", format_name)
    assert f"{tmp_path / 'app'}: .gopclntab {message}" in result.stderr


def test_invalid_record_is_refused(get_execution, convert_patched):
    start = find_section(get_execution().program, ".gopclntab").start

    def damage_record(image):
        (records_offset,) = struct.unpack_from("<Q", image, start + HEADER_RECORDS_OFFSET)
        struct.pack_into("<I", image, start + records_offset + 8 * 17 + 4, 1 << 30)

    assert ".gopclntab is damaged: the record of function 17 is invalid" in convert_patched(damage_record).stderr


def test_old_version_is_refused_only_by_pprof(get_execution, convert_patched):
    start = find_section(get_execution().program, ".gopclntab").start

    def set_version(image):
        image[start] = 0xf0

    assert ".gopclntab has version 0xfffffff0, from before Go 1.20" in convert_patched(set_version).stderr
    assert b"main.hashShapes" not in convert_patched(set_version, "-f", "heatmap", status=0).stdout


def test_random_damage_gives_a_profile_or_an_error(get_execution, convert_patched):
    table, rng, statuses = find_section(get_execution().program, ".gopclntab"), random.Random(1), set()

    def damage_tables(image):
        subtable_offsets = struct.unpack_from("<5Q", image, table.start + 32)
        start, end = rng.choice(list(zip(subtable_offsets, [*subtable_offsets[1:], len(table)])))
        for offset in rng.sample(range(start, end), (end - start) // rng.choice([5, 500])):
            image[table.start + offset] = rng.randrange(256)

    for _ in range(20):
        result = convert_patched(damage_tables, status=None)
        statuses.add(result.returncode)
        if result.returncode:
            assert ".gopclntab is damaged" in result.stderr
        else:
            assert Profile(result.stdout).stacks["cpu"]
    assert statuses == {0, 1}


def test_recipe(bm, sampling_privileges, tmp_path):
    directory = shutil.copytree(GO_SOURCE_DIRECTORY, tmp_path / "shapes")
    prelude = shlex.join(["export", *map("=".join, GO_ENVIRONMENT.items())])

    def run_section(heading, functions=""):
        return doc_examples.run_commands(bm, "go.md", directory, heading, {"go": find_go()}, f"{prelude}\n{functions}")

    def assert_optimized(functions=""):
        log = run_section("Checking the result", functions).stdout
        assert "PGO devirtualizing interface call item.area to rectangle.area" in log
        assert "inlining call to mix" in log
        assert "<main.mix>" not in run_command("objdump", "--disassemble=main.hashShapes", directory / "app")

    run_section("From first build to optimized binary")
    assert_optimized()
    source = directory / "main.go"
    source.write_text(source.read_text().replace("\t\thash = mix(", "\t\tarea += len(mode)\n\t\thash = mix("))
    run_section("The next release", MAIN_PACKAGE_PGO)
    assert_optimized(MAIN_PACKAGE_PGO)
