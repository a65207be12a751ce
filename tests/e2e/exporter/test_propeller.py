"""Validates Propeller's protobuf with a model of its edge inference, and layouts with clang and lld."""

import platform
import re
import struct
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from support import doc_examples, elf_builder
from support import perf_data_builder as pd
from support import program_generator, single_step
from support.paths import PROGRAMS, ROOT
from support.propeller_model import PropellerModel, read_blocks, read_protobuf
from support.sample_recordings import BIAS, EVENT, PID, encode_branch_sample
from support.service import COMMAND_TIMEOUT

pytestmark = [pytest.mark.slow,
              pytest.mark.skipif(platform.machine() != "x86_64", reason="the walker requires x86-64")]

FREESTANDING = ["-O2", "-ffunction-sections", "-ffreestanding", "-nostdlib", "-static", "-mgeneral-regs-only"]
BLOCK_MAP_FLAG = "-fbasic-block-address-map"
HASH_FLAGS = ["-mllvm", "-emit-bb-hash"]
INFER_FLAGS = ["-mllvm", "-basic-block-section-match-infer"]


def run_process(*command, **options):
    return subprocess.run([str(argument) for argument in command], check=True, capture_output=True,
                          timeout=COMMAND_TIMEOUT, **options)


@pytest.fixture(scope="session")
def run_clang(require_tool):
    """run_clang(version, output, *arguments) compiles and links, asserts that stderr is empty and returns `output`."""
    def compile_and_link(version, output, *arguments):
        linker = require_tool("ld.lld-19" if version == 19 else "ld.lld-22")
        result = run_process(require_tool(f"clang-{version}"), f"--ld-path={linker}", "-Wl,--build-id", *arguments,
                             "-o", output)
        assert not result.stderr, result.stderr
        return output
    return compile_and_link


@pytest.fixture(scope="session")
def generated_program_flags(tmp_path_factory):
    path = tmp_path_factory.mktemp("generated") / "generated.c"
    path.write_text(program_generator.generate_source())
    return [path, *FREESTANDING]


def record_walks(bm, program):
    raw = Path(f"{program}.data")
    bm("record", "--source", "walk", "-F", "4000", "--raw", raw, "-o", "/dev/null", "--", program, text=False)
    return raw


@pytest.fixture(scope="session")
def recorded_program(bm, run_clang, generated_program_flags):
    program = run_clang(22, generated_program_flags[0].with_name("generated"), *generated_program_flags, BLOCK_MAP_FLAG,
                        "-DROUNDS=40000")
    return program, record_walks(bm, program)


def read_branch_stacks(recording):
    """Yields the (source, target) pairs of each sample in `recording`. Skips samples with no branches."""
    for kind, body in pd.split_records(recording.read_bytes()):
        if kind == pd.SAMPLE and body[56:]:
            yield [entry[:2] for entry in struct.iter_unpack("<3Q", body[56:])]


def write_stack_recording(write_perf_data, program, stacks):
    maps = [EVENT.encode_mmap(PID, 1, s.address, s.size, s.offset, str(program))
            for s in elf_builder.read_binary(program).text]
    return write_perf_data([*maps, *(EVENT.encode_sample(PID, 9, stack[0][1], stack) for stack in stacks)])


def assert_edge_weights_match(bm, require_tool, program, recording, stacks, is_aarch64):
    model = PropellerModel(read_blocks(require_tool("llvm-readobj-22"), program), is_aarch64)

    def filter_nonempty_blocks(edges):
        """Removes edges from empty blocks, which no branch record can reference."""
        return {edge: weight for edge, weight in edges.items() if model.blocks[edge[0]].size}
    expected = filter_nonempty_blocks(model.compute_edges_from_stacks(stacks))
    assert len(expected) >= 1000
    assert filter_nonempty_blocks(model.compute_edges_from_protobuf(bm.export_profile("propeller", "-b", program,
                                                                                      recording))) == expected
    assert filter_nonempty_blocks(model.compute_edges_from_protobuf(bm.export_profile("propeller", "--plain", "-b",
                                                                                      program, recording))) != expected


def test_protobuf_edge_weights_match_branch_stacks_on_x86(bm, require_tool, recorded_program, write_perf_data):
    """Rewrites the walks as hardware branch stacks, because an export of walks also contains inferred counts."""
    program, stacks = recorded_program[0], list(read_branch_stacks(recorded_program[1]))
    assert_edge_weights_match(bm, require_tool, program, write_stack_recording(write_perf_data, program, stacks),
                              stacks, is_aarch64=False)


def test_protobuf_edge_weights_match_branch_stacks_on_aarch64(bm, require_tool, run_clang, generated_program_flags,
                                                              write_perf_data, tmp_path):
    program = run_clang(22, tmp_path / "generated", "--target=aarch64-linux-gnu", *generated_program_flags,
                        BLOCK_MAP_FLAG, "-DROUNDS=40")
    run_process(require_tool("qemu-aarch64"), "-singlestep", "-d", "exec,nochain", "-D", tmp_path / "log", program)
    steps = [int(pc, 16) for pc in re.findall(r"\[\w+/(\w+)/", (tmp_path / "log").read_text())]
    taken = [(pc, following) for pc, following in zip(steps, steps[1:]) if following != pc + 4]
    stacks = [taken[index:index + 32][::-1] for index in range(0, len(taken), 37)]
    recording = write_stack_recording(write_perf_data, program, stacks)
    assert_edge_weights_match(bm, require_tool, program, recording, stacks, is_aarch64=True)
    clusters, symbols = export_layout(bm, program, recording)
    optimized = rebuild_with_layout(run_clang, 22, program, "--target=aarch64-linux-gnu", *generated_program_flags,
                                    "-DROUNDS=40")
    assert_layout_applied(require_tool, program, optimized, clusters, symbols)
    assert run_process("qemu-aarch64", optimized).stdout == run_process("qemu-aarch64", program).stdout


@pytest.fixture(scope="session")
def relocatable_object(bm, require_tool, run_clang, generated_program_flags, tmp_path_factory):
    """(object file with one text section, branch stacks as section offsets, executable linked from the object)."""
    directory = tmp_path_factory.mktemp("object")
    run_process(require_tool("clang-22"), "-c", generated_program_flags[0], "-O2", "-ffreestanding", "-fPIE",
                "-mgeneral-regs-only", BLOCK_MAP_FLAG, "-DROUNDS=20000", "-o", directory / "generated.ko")
    program = run_clang(22, directory / "generated", "-nostdlib", "-static", "-Wl,-Ttext=0x400000",
                        directory / "generated.ko")
    recording = record_walks(bm, program)
    stacks = [[(a - 0x400000, b - 0x400000) for a, b in stack] for stack in read_branch_stacks(recording)]
    return directory / "generated.ko", stacks, program


@pytest.mark.parametrize("kind", ["shared object", "kernel", "module"])
def test_layout_is_independent_of_binary_type(bm, run_clang, relocatable_object, write_perf_data, tmp_path, kind):
    binary, stacks, program = relocatable_object
    linked_stacks = [[(a + 0x400000, b + 0x400000) for a, b in stack] for stack in stacks]
    expected = export_layout(bm, program, write_stack_recording(write_perf_data, program, linked_stacks))
    start, mode = 0xffff_ffff_c000_0000, pd.KERNEL
    if kind == "module":
        mapping = EVENT.encode_mmap(2**32 - 1, 0, start, 1 << 20, 0, "[generated]", version=1)
    elif kind == "kernel":
        binary = run_clang(22, tmp_path / "vmlinux", "-nostdlib", "-static", "-Wl,-Ttext=0xffffffff81000000",
                           "-Wl,--defsym=_text=0xffffffff81000000", binary)
        mapping = EVENT.encode_mmap(2**32 - 1, 0, start, 1 << 20, start, "[kernel.kallsyms]_text")
    else:
        binary = run_clang(22, tmp_path / "generated.so", "-nostdlib", "-shared", "-Wl,-Bsymbolic,-Ttext=0x400000",
                           binary)
        start, mode, text = BIAS, pd.USER, elf_builder.read_binary(binary).text[0]
        mapping = EVENT.encode_mmap(PID, 1, start, text.size, text.offset, str(binary))
    relocated_stacks = ([(a + start, b + start) for a, b in stack] for stack in stacks)
    recording = write_perf_data([mapping, *(EVENT.encode_sample(PID, 9, stack[0][1], stack, mode=mode)
                                            for stack in relocated_stacks)])
    assert export_layout(bm, binary, recording) == expected


def export_layout(bm, program, recording, *options):
    """Returns ({function name: block IDs of its hot cluster}, symbol order)."""
    bm("convert", recording, "-b", program, "-f", "propeller-layout", "-o", program, *options)
    text = Path(f"{program}.cc.txt").read_text()
    matches = re.findall(r"^(?:f |!)([^!].*)\n(?:c|!!)(.*)", text, re.M)
    return {name: [int(block) for block in blocks.split()] for name, blocks in matches}, \
        Path(f"{program}.ld.txt").read_text().split()


def rebuild_with_layout(run_clang, version, program, *arguments):
    return run_clang(version, program.with_suffix(".opt"), *arguments, *([BLOCK_MAP_FLAG] if version >= 19 else []),
                     f"-fbasic-block-sections=list={program}.cc.txt", f"-Wl,--symbol-ordering-file={program}.ld.txt",
                     "-Wl,--no-warn-symbol-ordering")


def list_functions(require_tool, program):
    return [line.split()[2] for line in run_process(require_tool("nm"), "-n", program, text=True).stdout.splitlines()
            if re.match(r"\w+ [tTwW] [^$]", line)]


def assert_symbol_order_applied(require_tool, program, optimized, symbols):
    actual_order = [name for name in list_functions(require_tool, optimized) if name in symbols]
    assert actual_order == [name for name in symbols if name in actual_order]
    assert set(symbols) & set(list_functions(require_tool, program)) <= set(actual_order)
    hot = [name for name in actual_order if not name.endswith(".cold")]
    assert hot != [name for name in list_functions(require_tool, program) if name in hot]


def assert_layout_applied(require_tool, program, optimized, clusters, symbols):
    def get_block_orders(binary):
        blocks = read_blocks(require_tool("llvm-readobj-22"), binary)
        return {name: [b.id for b in blocks if b.function == name and b.id in hot] for name, hot in clusters.items()}
    assert get_block_orders(optimized) == clusters != get_block_orders(program)
    assert_symbol_order_applied(require_tool, program, optimized, symbols)
    assert any(name.endswith(".cold") for name in list_functions(require_tool, optimized))


@pytest.mark.parametrize("version", [14, 16, 19, 22])
def test_clang_and_lld_apply_layout_to_c_program(bm, require_tool, run_clang, generated_program_flags, tmp_path,
                                                 version):
    flags = [*generated_program_flags, "-DROUNDS=20000"]
    program = run_clang(version, tmp_path / "generated", *flags,
                        BLOCK_MAP_FLAG if version >= 19 else "-fbasic-block-sections=labels")
    clusters, symbols = export_layout(bm, program, record_walks(bm, program))
    assert Path(f"{program}.cc.txt").read_text().startswith("v1\n" if version >= 19 else "!")
    optimized = rebuild_with_layout(run_clang, version, program, *flags)
    if version >= 19:
        assert_layout_applied(require_tool, program, optimized, clusters, symbols)
    else:
        assert_symbol_order_applied(require_tool, program, optimized, symbols)
        assert sum(name.endswith(".cold") for name in list_functions(require_tool, optimized)) > 10
    assert run_process(optimized).stdout == run_process(program).stdout


@pytest.mark.parametrize("version", [19, 22])
def test_layout_preserves_exception_handling(bm, require_tool, run_clang, tmp_path, version):
    flags = ["--driver-mode=g++", "-O2", "-ffunction-sections", PROGRAMS / "thrower.cpp"]
    program = run_clang(version, tmp_path / "thrower", *flags, BLOCK_MAP_FLAG)
    clusters, symbols = export_layout(bm, program, record_walks(bm, program))
    optimized = rebuild_with_layout(run_clang, version, program, *flags)
    assert_layout_applied(require_tool, program, optimized, clusters, symbols)
    assert "main.eh" not in list_functions(require_tool, optimized)
    assert run_process(optimized).stdout == run_process(program).stdout
    assert run_process(optimized, "throw").stdout == run_process(program, "throw").stdout != run_process(program).stdout


@pytest.mark.parametrize("features", ["-pgo-analysis-map=all", "-pgo-analysis-map=bb-freq", "-emit-bb-hash"])
def test_layout_is_independent_of_block_map_features(bm, run_clang, generated_program_flags, recorded_program, tmp_path,
                                                     features):
    program = run_clang(22, tmp_path / "generated", *generated_program_flags, BLOCK_MAP_FLAG, "-DROUNDS=40000",
                        "-mllvm", features)
    assert export_layout(bm, program, recorded_program[1], "--profiled-name",
                         "generated") == export_layout(bm, *recorded_program)


def test_optimized_binary_gives_similar_hot_blocks_and_exact_protobuf(bm, require_tool, run_clang, write_perf_data,
                                                                      generated_program_flags, recorded_program):
    first, _ = export_layout(bm, *recorded_program)
    optimized = rebuild_with_layout(run_clang, 22, recorded_program[0], *generated_program_flags, "-DROUNDS=40000")
    recording = record_walks(bm, optimized)
    second, _ = export_layout(bm, optimized, recording)
    hot = [{(name, block) for name, blocks in clusters.items() for block in blocks} for clusters in (first, second)]
    assert len(hot[0] & hot[1]) > 0.8 * len(hot[0])
    stacks = list(read_branch_stacks(recording))
    assert_edge_weights_match(bm, require_tool, optimized, write_stack_recording(write_perf_data, optimized, stacks),
                              stacks, is_aarch64=False)


@pytest.fixture(scope="session")
def traced_program_flags(tmp_path_factory):
    """A small program for stepper.c. With -DNEXT, each function starts with more blocks, which renumbers the others."""
    path = tmp_path_factory.mktemp("traced") / "traced.c"
    source = program_generator.generate_source(function_count=7)
    edit = "\n#ifdef NEXT\nif (sink == 12345678) { sink = 1; if (sink == 2) sink = 3; }\n#endif\n"
    for old, new in {"(unsigned long x) {": f"(unsigned long x) {{{edit}",
                     "void _start(void) {": "#include <signal.h>\nint main(void) { raise(SIGTRAP);",
                     "invoke_syscall(1,": "raise(SIGTRAP); invoke_syscall(1,"}.items():
        source = source.replace(old, new)
    path.write_text(source)
    return [path, "-O2", "-ffunction-sections", "-no-pie", "-DROUNDS=20"]


def write_complete_trace(stepper, program):
    """Returns the path of pre-aggregated text with every branch inside `program`, and the (source, target) pairs."""
    (text,) = elf_builder.read_binary(program).text
    branches = [branch[:2] for branch in single_step.trace_program(stepper, program).branches]
    traces = Counter((*branch, following[0]) for branch, following in zip(branches, branches[1:]))
    path = Path(f"{program}.preagg")
    path.write_text("".join("T %x %x %x %d\n" % (*trace, count) for trace, count in traces.items()
                            if all(0 <= address - text.address < text.size for address in trace)))
    return path, branches


def read_block_lines(program, letter):
    """Returns {function name: the fields of its line that starts with `letter`} from the cc profile of `program`."""
    sections = Path(f"{program}.cc.txt").read_text().split("\nf ")[1:]
    return {section.split()[0]: line.split()[1:] for section in sections for line in section.splitlines()[1:]
            if line.startswith(f"{letter} ")}


def write_layout_with_clones(require_tool, program, clusters):
    """Replaces the cc profile of `program`. Each function gets a clone and two clusters, if it has enough blocks."""
    blocks, lines = read_blocks(require_tool("llvm-readobj-22"), program), ["v1"]
    for name, hot in clusters.items():
        paths = [(a.id, b.id) for a, b in zip(blocks, blocks[1:])
                 if a.function == name and a.can_fall_through and a.id in hot and b.id in hot]
        lines.append(f"f {name}")
        ids = list(map(str, hot))
        for predecessor, cloned in paths[len(paths) // 2:][:1]:
            lines.append(f"p {predecessor} {cloned}")
            ids.insert(hot.index(predecessor) + 1, f"{cloned}.1")
        lines += [" ".join(["c", *cluster]) for cluster in (ids[:2], ids[2:]) if cluster]
    Path(f"{program}.cc.txt").write_text("\n".join(lines) + "\n")


@pytest.mark.parametrize("version", [19, 22])
def test_split_binary_with_clones_gives_the_layout_of_the_original(bm, require_tool, run_clang, traced_program_flags,
                                                                   stepper, tmp_path, version):
    flags = [*traced_program_flags, *(HASH_FLAGS if version >= 22 else [])]
    program = run_clang(version, tmp_path / "traced", *flags, BLOCK_MAP_FLAG)
    trace, _ = write_complete_trace(stepper, program)
    first, first_symbols = export_layout(bm, program, trace)
    first_counts = read_block_lines(program, "g")
    write_layout_with_clones(require_tool, program, first)
    optimized = rebuild_with_layout(run_clang, version, program, *flags).rename(tmp_path / "cloned")
    blocks = read_blocks(require_tool("llvm-readobj-22"), optimized)
    assert len({(block.function, block.id) for block in blocks}) < len(blocks)
    assert any(".__part." in name for name in list_functions(require_tool, optimized))

    optimized_trace, _ = write_complete_trace(stepper, optimized)
    second, second_symbols = export_layout(bm, optimized, optimized_trace)
    assert {name: sorted(hot) for name, hot in second.items()} == {name: sorted(hot) for name, hot in first.items()}
    assert sorted(second_symbols) == sorted(first_symbols)

    def parse_counts(lines):
        return {name: {fields[0]: sorted(fields[1:]) for fields in (block.split(",") for block in line)}
                for name, line in lines.items()}
    assert parse_counts(read_block_lines(optimized, "g")) == parse_counts(first_counts)
    assert bool(first_counts) == (version >= 22)
    assert_layout_applied(require_tool, program, rebuild_with_layout(run_clang, version, optimized, *flags), second,
                          second_symbols)

    order = bm.export_profile("symbol-order", "-b", optimized, optimized_trace).decode().split()
    assert sorted(order) == sorted(first)


def test_symbol_order_counts_calls_from_split_parts(bm, require_tool, run_clang, tmp_path):
    """The profile's only branch is a call from caller.cold."""
    (tmp_path / "split.c").write_text("""
        volatile int sink;
        __attribute__((noinline)) void callee(void) { sink = 1; }
        void caller(void) { if (sink) { callee(); sink = 2; } }
        void _start(void) {}
    """)
    (tmp_path / "split.cc.txt").write_text("v1\nf caller\nc 0\n")
    program = run_clang(22, tmp_path / "split", tmp_path / "split.c", *FREESTANDING, BLOCK_MAP_FLAG,
                        f"-fbasic-block-sections=list={tmp_path / 'split.cc.txt'}")
    listing = run_process(require_tool("objdump"), "-d", program, text=True).stdout
    source, target = re.search(r"<caller.cold>:.*?(\w+):[^\n]*call +(\w+) <callee>", listing, re.S).groups()
    (tmp_path / "split.preagg").write_text(f"B {source} {target} 100 0\n")
    assert bm.export_profile("symbol-order", "-b", program, tmp_path / "split.preagg") == b"caller\ncallee\n"


def test_empty_cold_part_does_not_hide_the_function_at_its_address(bm, require_tool, run_clang, tmp_path):
    (tmp_path / "empty.c").write_text("""
        volatile int sink;
        void empty(void) { if (sink) { __asm__ volatile(""); __builtin_unreachable(); } sink = 1; }
        void _start(void) { for (;;) sink++; }
    """)
    (tmp_path / "empty.cc.txt").write_text("v1\nf empty\nc 0 2\n")
    (tmp_path / "empty.ld.txt").write_text("empty\nempty.cold\n_start\n")
    program = rebuild_with_layout(run_clang, 22, tmp_path / "empty", tmp_path / "empty.c", *FREESTANDING, "-Os")
    *_, cold, _, loop = read_blocks(require_tool("llvm-readobj-22"), program)
    assert (cold.function, cold.size, cold.start) == ("empty", 0, loop.start)
    (tmp_path / "loop.preagg").write_text(f"B {loop.start + loop.size - 2:x} {loop.start:x} 100 0\n")
    assert list(export_layout(bm, program, tmp_path / "loop.preagg")[0]) == ["_start"]


def test_clang_matches_block_hashes_in_edited_source(bm, require_tool, run_clang, traced_program_flags, stepper,
                                                     tmp_path):
    program = run_clang(22, tmp_path / "traced", *traced_program_flags, BLOCK_MAP_FLAG, *HASH_FLAGS)
    clusters, symbols = export_layout(bm, program, write_complete_trace(stepper, program)[0])
    dump = run_process(require_tool("llvm-readobj-22"), "--bb-addr-map", program, text=True).stdout
    expected_hashes = {function.split()[0]: [f"{block_id}:{int(value, 16):x}" for block_id, value
                                             in re.findall(r"ID: (\d+).*?Hash: (\w+)", function, re.S)]
                       for function in dump.split("Name: ")[1:]}
    assert read_block_lines(program, "h") == {name: expected_hashes[name] for name in clusters}
    assert_layout_applied(require_tool, program, rebuild_with_layout(run_clang, 22, program, *traced_program_flags),
                          clusters, symbols)

    def measure_cold_share(*flags):
        """Returns the share of the edited program's branches that are in cold parts."""
        edited = rebuild_with_layout(run_clang, 22, program, *traced_program_flags, "-DNEXT", *flags)
        cold_parts = [range(int(start, 16), int(start, 16) + int(size, 16)) for start, size in re.findall(
            r"^(\w+) (\w+) t \S+\.cold$", run_process(require_tool("nm"), "-S", edited, text=True).stdout, re.M)]
        assert len(cold_parts) >= 3
        _, branches = write_complete_trace(stepper, edited)
        return sum(source in part for source, _ in branches for part in cold_parts) / len(branches)
    assert measure_cold_share() > 0.2
    assert measure_cold_share(*INFER_FLAGS) < 0.02


@pytest.mark.threaded
def test_layout_is_independent_of_thread_count(bm, recorded_program):
    assert export_layout(bm, *recorded_program, "-j", 1) == export_layout(bm, *recorded_program, "-j", 16)


STATIC_FUNCTION_SOURCE = """
static __attribute__((noinline)) unsigned twin(unsigned x) {
    static volatile unsigned sink;
    for (int i = 0; i < 50; i++) { if (sink == 12345) sink = x / sink; x = x * 5 + 1; }
    return x;
}
unsigned %s(unsigned x) { return twin(x) + 1; }
"""
MAIN_SOURCE = """
unsigned a(unsigned), b(unsigned);
int main(void) { unsigned x = 0; for (int i = 0; i < 2000000; i++) x = a(b(x)); return x == 7; }
int other_name(void) __attribute__((alias("main")));
"""


@pytest.mark.parametrize("debug", [["-g"], []], ids=["with debug information", "without"])
def test_layout_lists_aliases_and_disambiguates_static_functions(bm, require_tool, run_clang, tmp_path, debug):
    sources = {"a.c": STATIC_FUNCTION_SOURCE % "a", "b.c": STATIC_FUNCTION_SOURCE % "b", "main.c": MAIN_SOURCE}
    for name, text in sources.items():
        (tmp_path / name).write_text(text)
    flags = ["-O2", "-ffunction-sections", *debug, *(tmp_path / name for name in sources)]
    program = run_clang(22, tmp_path / "same_name", *flags, BLOCK_MAP_FLAG)
    message = bm("convert", record_walks(bm, program), "-b", program, "-f", "propeller-layout", "-o", program).stderr
    text = Path(f"{program}.cc.txt").read_text()
    assert re.search("^f (main other_name|other_name main)$", text, re.M)
    assert len(re.findall(r"^m .*[ab]\.c\nf twin$", text, re.M)) == text.count("f twin") == 2 * len(debug)
    assert ("-funique-internal-linkage-names" in message) != bool(debug)
    assert list_functions(require_tool,
                          rebuild_with_layout(run_clang, 22, program, *flags)).count("twin.cold") == 2 * len(debug)


@pytest.mark.parametrize("source", ["walk", "ip"])
def test_symbol_order_needs_no_block_map(bm, require_tool, generated_program_flags, tmp_path, source):
    command = [require_tool("gcc"), *generated_program_flags, "-DROUNDS=40000", "-Wl,--build-id", "-fuse-ld=lld",
               f"-B{Path(require_tool('ld.lld-22')).resolve().parent}"]
    run_process(*command, "-o", tmp_path / "generated")
    recording = record_walks(bm, tmp_path / "generated")
    if source == "ip":
        samples = (struct.unpack_from("<Q", body)[0] for kind, body in pd.split_records(recording.read_bytes())
                   if kind == pd.SAMPLE)
        recording.write_text("E cycles\n" + "".join(f"S {ip:x} 1\n" for ip in list(samples)))
    bm("convert", recording, "-b", tmp_path / "generated", "-f", "symbol-order", "-o", tmp_path / "order")
    run_process(*command, f"-Wl,--symbol-ordering-file={tmp_path / 'order'}", "-o", tmp_path / "ordered")
    assert_symbol_order_applied(require_tool, tmp_path / "generated", tmp_path / "ordered",
                                (tmp_path / "order").read_text().split())
    assert run_process(tmp_path / "ordered").stdout == run_process(tmp_path / "generated").stdout


def test_large_counts_are_scaled_for_propeller(bm, require_tool, recorded_program, tmp_path):
    program, recording = recorded_program
    lines = (line.split() for line in bm.export_profile("bolt-preagg", "-b", program, recording).decode().splitlines())
    large_profile = tmp_path / "huge.preagg"
    large_profile.write_text("".join(" ".join([*fields[:3], fields[3] + "0" * 9, *fields[4:]]) + "\n"
                                     for fields in lines))
    model = PropellerModel(read_blocks(require_tool("llvm-readobj-22"), program), is_aarch64=False)
    small, large = (model.compute_edges_from_protobuf(bm.export_profile("propeller", "-b", program, path))
                    for path in (recording, large_profile))
    assert 10**7 < max(large.values()) <= 2 * 10**8
    factor = max(large.values()) / max(small.values())
    assert all(large[edge] == pytest.approx(weight * factor, rel=0.01) for edge, weight in small.items())
    assert max(read_protobuf(bm.export_profile("propeller", "--plain", "-b", program,
                                               large_profile))[0].values()) > 10**10


def test_missing_block_map_is_diagnosed(bm, write_perf_data, app, tmp_path):
    path = write_perf_data([app.encode_mappings(EVENT, PID, 1, BIAS), encode_branch_sample(0x5010, 0x5200)])
    assert BLOCK_MAP_FLAG in bm("convert", path, "-b", app.path, "-f", "propeller", "-o", tmp_path / "out.pb").stderr
    assert BLOCK_MAP_FLAG in bm("convert", path, "-b", app.path, "-f", "propeller-layout", "-o", tmp_path / "x",
                                status=1).stderr
    assert not list(tmp_path.glob("x*"))


@pytest.mark.parametrize("kind", ["propeller-layout", "symbol-order"])
def test_binary_with_only_dynamic_symbols_is_rejected(bm, require_tool, run_clang, generated_program_flags, tmp_path,
                                                      kind):
    flags = [flag for flag in generated_program_flags if flag != "-static"]
    program = run_clang(22, tmp_path / "generated", *flags, BLOCK_MAP_FLAG, "-DROUNDS=20000", "-static-pie", "-fPIE",
                        "-Wl,-E")
    recording = record_walks(bm, program)
    run_process(require_tool("strip"), program)
    assert b" _start" in run_process(require_tool("nm"), "-D", program).stdout
    assert "unstripped" in bm("convert", recording, "-b", program, "-f", kind, "-o", tmp_path / "x", status=1).stderr


def test_mismatched_binary_is_rejected(bm, run_clang, generated_program_flags, recorded_program, tmp_path):
    program = run_clang(22, tmp_path / "generated", *generated_program_flags, BLOCK_MAP_FLAG, "-DROUNDS=40000", "-O1")
    for options in ([], ["--profiled-name", "generated"]):
        result = bm("convert", recorded_program[1], "-b", program, *options, "-f", "propeller-layout", "-o",
                    tmp_path / "x", status=1)
        assert "wrong binary" in result.stderr and not list(tmp_path.glob("x*"))


@pytest.mark.parametrize("guid", [b"", bytes(range(1, 9))], ids=["without GUID", "with GUID"])
def test_block_map_version_6_gives_the_same_layout(bm, require_tool, recorded_program, tmp_path, guid):
    """No installed compiler emits version 6, so the test rewrites the function headers of a version 5 map."""
    def export_layout_files(program):
        bm("convert", recorded_program[1], "-b", program, "-f", "propeller-layout", "-o", tmp_path / "layout")
        return [(tmp_path / f"layout.{kind}.txt").read_text() for kind in ("cc", "ld")]

    section, program = tmp_path / "section", tmp_path / "generated"
    run_process(require_tool("llvm-objcopy-22"), f"--dump-section=.llvm_bb_addr_map={section}", recorded_program[0],
                program)
    addresses = {struct.pack("<Q", int(address, 16))
                 for address in re.findall(rb"^(\w+) [tT] ", run_process(require_tool("nm"), program).stdout, re.M)}
    header = rb"\x05(.)\x00(?=" + b"|".join(map(re.escape, addresses)) + b")"
    data, function_count = re.subn(header, lambda match: bytes([6, match[1][0], bool(guid)]) + guid,
                                   section.read_bytes(), flags=re.S)
    assert function_count > 1
    section.write_bytes(data)
    run_process("llvm-objcopy-22", f"--update-section=.llvm_bb_addr_map={section}", program)
    assert export_layout_files(program) == export_layout_files(recorded_program[0])


@pytest.mark.parametrize("corrupt_section, cause", [(lambda data: b"\x09" + data[1:], "version 9"),
                                                    (lambda data: data[:-1], "block map is corrupt")])
def test_invalid_block_map_is_rejected(run_with_memory_limit, require_tool, recorded_program, tmp_path, corrupt_section,
                                       cause):
    section, program = tmp_path / "section", tmp_path / "generated"
    run_process(require_tool("llvm-objcopy-22"), f"--dump-section=.llvm_bb_addr_map={section}", recorded_program[0],
                program)
    section.write_bytes(corrupt_section(section.read_bytes()))
    run_process("llvm-objcopy-22", f"--update-section=.llvm_bb_addr_map={section}", program)
    result = run_with_memory_limit("convert", recorded_program[1], "-j2", "-b", program, "-f", "propeller-layout", "-o",
                                   program, status=1)
    assert cause in result.stderr
    result = run_with_memory_limit("convert", recorded_program[1], "-j2", "-b", program, "-f", "symbol-order", "-o",
                                   tmp_path / "order", status=0 if "version" in cause else 1)
    assert cause in result.stderr


@pytest.mark.parametrize("heading", ["Without LTO", "With ThinLTO", "Matching by block hashes"])
def test_documented_commands_produce_optimized_binary_that_can_be_profiled(bm, require_tool, tmp_path, heading):
    require_tool("clang-22")
    source = (ROOT / "scripts/demo.c").read_text()
    source = source.replace("primes += is_prime(n);", 'primes += is_prime(n); if (primes > n) puts("cold");')
    (tmp_path / "app.c").write_text(source.replace("clock() < CLOCKS_PER_SEC", "n < 300000"))
    doc_examples.run_commands(bm, "propeller.md", tmp_path, heading)
    assert any(name.endswith(".cold") for name in list_functions(require_tool, tmp_path / "app.opt"))
    assert run_process(tmp_path / "app.opt").stdout == run_process(tmp_path / "app").stdout
    doc_examples.run_commands(bm, "propeller.md", tmp_path, "Profiling an optimized binary")
    assert re.search(r"^f .*is_prime", (tmp_path / "next.cc.txt").read_text(), re.M)
