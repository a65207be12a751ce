"""Samples in the kernel and its modules."""

import re

import pytest

from llvm.llvm_tools import (FS_FLAGS, PROBE_FLAG, STACK_EVENT, export_text, get_stack_samples,
                             write_stack_recordings)
from support import perf_data_builder as pd
from support import source_profiles
from support.elf_builder import ET_EXEC, ET_REL, Segment, encode_build_id_record, write_binary
from support.export_readers import EXTERNAL_ADDRESS, read_propeller
from support.sample_recordings import EVENT, PID, encode_branch_sample, sum_by_path
from support.single_step import run_command
from support.source_profiles import LLD, read_profile

KERNEL_PID = 2**32 - 1
TEXT, STEXT, SIZE = 0xffff_ffff_8100_0000, 0xffff_ffff_8100_1000, 0x8000
SYMBOLS = {"_text": TEXT, "_stext": STEXT}
EDGE = (TEXT + 0x2010, TEXT + 0x2200)
KASLR_OFFSET = 0x1e60_0000
MODULE_ADDRESS = 0xffff_ffff_c000_0000


def write_kernel(path, **options):
    options.setdefault("symbols", SYMBOLS)
    return write_binary(path, [Segment(0x1000, TEXT, SIZE)], kind=ET_EXEC, note_alignment=None, **options)


def write_module(path):
    return write_binary(path, [Segment(0x1000, 0, 0x2000)], kind=ET_REL)


@pytest.fixture
def vmlinux(tmp_path):
    return write_kernel(tmp_path / "vmlinux")


def encode_kernel_records(kaslr_offset, base_symbol="_text", name="[kernel.kallsyms]", **options):
    start = SYMBOLS[base_symbol] + kaslr_offset
    return [EVENT.encode_mmap(KERNEL_PID, 0, start, TEXT + kaslr_offset + SIZE - start, start, name + base_symbol,
                              **options), encode_branch_sample(*EDGE, bias=kaslr_offset, mode=pd.KERNEL)]


@pytest.mark.parametrize("name", ["[kernel.kallsyms]", "/boot/vmlinux-6.1.0"])
@pytest.mark.parametrize("base_symbol", SYMBOLS)
@pytest.mark.parametrize("kaslr_offset", [0, KASLR_OFFSET])
@pytest.mark.parametrize("version", [1, 2])
def test_kaslr_offset_is_subtracted(bm, write_perf_data, vmlinux, version, kaslr_offset, base_symbol, name):
    assert bm.get_edges(vmlinux.path, write_perf_data(encode_kernel_records(kaslr_offset, base_symbol, name,
                                                                            version=version))) == {EDGE: 1}


def test_legacy_kernel_mapping_at_address_zero_excludes_user_samples(bm, write_perf_data, vmlinux):
    mapping = EVENT.encode_mmap(KERNEL_PID, 0, 0, MODULE_ADDRESS, STEXT + KASLR_OFFSET, "[kernel.kallsyms]_stext",
                                version=1)
    path = write_perf_data([mapping, encode_branch_sample(*EDGE, bias=KASLR_OFFSET, mode=pd.KERNEL),
                            encode_branch_sample(0x5000, 0x6000, bias=0)])
    assert bm.get_edges(vmlinux.path, path) == {EDGE: 1}
    assert bm.get_report(path)["counted"] == 1


@pytest.mark.parametrize("table_path", ["[kernel.kallsyms]", "/boot/vmlinux-5.4.kodiak"])
def test_kernel_is_matched_by_build_id_in_notes_section(bm, write_perf_data, tmp_path, vmlinux, table_path):
    renamed = write_kernel(tmp_path / "image")
    path = write_perf_data([*encode_kernel_records(KASLR_OFFSET),
                            encode_build_id_record(table_path, renamed.build_id, pd.KERNEL)])
    assert bm.get_edges(renamed.path, path) == {EDGE: 1}
    assert "wrong binary" in bm("convert", path, "-b", vmlinux.path, "-o", "-", status=1).stderr


@pytest.mark.parametrize("identified_input_count", [0, 1, 2])
def test_inputs_with_different_base_symbols_are_merged(bm, write_perf_data, vmlinux, identified_input_count):
    inputs = [write_perf_data(encode_kernel_records(i * KASLR_OFFSET, base_symbol,
                                                    build_id=vmlinux.build_id * (i < identified_input_count)),
                              name=base_symbol) for i, base_symbol in enumerate(SYMBOLS)]
    assert bm.get_edges(vmlinux.path, *inputs) == {EDGE: 2}


@pytest.mark.parametrize("relative_path", ["boot/vmlinux-6.1", "usr/lib/debug/boot/vmlinux-6.1",
                                           "usr/lib/debug/lib/modules/6.1/vmlinux", "lib/modules/6.1/build/vmlinux"])
def test_vmlinux_is_found_under_root_and_exported_once(bm, write_perf_data, tmp_path, relative_path):
    root, output_path = tmp_path / "root", tmp_path / "out"
    write_kernel(root / "boot/vmlinux-5.10")
    kernel = write_kernel(root / relative_path)
    inputs = [write_perf_data(encode_kernel_records(KASLR_OFFSET, base_symbol, build_id=kernel.build_id),
                              name=base_symbol) for base_symbol in SYMBOLS]
    bm("convert", *inputs, "--root", root, "-f", "propeller", "-o", output_path)
    assert {file.name: read_propeller(file.read_bytes()) for file in output_path.iterdir()} == {"vmlinux.pb": {EDGE: 2}}


def test_kernel_without_symbols_is_rejected(bm, write_perf_data, tmp_path):
    kernel = write_kernel(tmp_path / "vmlinux", symbols={})
    result = bm("convert", write_perf_data(encode_kernel_records(0)), "-b", kernel.path, "-f", "propeller", "-o", "-",
                status=1)
    assert "kernel base symbol _text not found" in result.stderr


@pytest.mark.parametrize("length", [0, 2**64 - 1])
def test_restricted_kernel_addresses_produce_warning(bm, write_perf_data, length):
    path = write_perf_data([EVENT.encode_mmap(KERNEL_PID, 0, 0, length, 0, "[kernel.kallsyms]_text"),
                            EVENT.encode_mmap(KERNEL_PID, 0, 0, 0x8000, 0, "[ext4]"),
                            encode_branch_sample(*EDGE, bias=0, mode=pd.KERNEL),
                            encode_branch_sample(0x5000, 0x6000, bias=0)])
    assert "kptr_restrict" in bm("report", path).stderr
    assert bm.get_report(path)["counted"] == 0


def encode_module_records(name):
    stack = [(MODULE_ADDRESS + 0x40, EDGE[0]), (MODULE_ADDRESS + 0x20, MODULE_ADDRESS)]
    return [*encode_kernel_records(0), EVENT.encode_mmap(KERNEL_PID, 0, MODULE_ADDRESS, 0x4000, 0, name, version=1),
            EVENT.encode_sample(PID, 5, EDGE[0], stack, mode=pd.KERNEL)]


MODULE_EDGES = {(0x20, 0): 1, (0x40, EXTERNAL_ADDRESS): 1}


@pytest.mark.parametrize("name",
                         ["[snd_hda]", *(f"/lib/modules/6.1/snd-hda.ko{suffix}" for suffix in ("", ".xz", ".zst"))])
def test_modules_are_separate_binaries(bm, write_perf_data, tmp_path, vmlinux, name):
    module, path = write_module(tmp_path / "snd-hda.ko"), write_perf_data(encode_module_records(name))
    assert bm.get_edges(module.path, path) == MODULE_EDGES
    assert bm.get_edges(vmlinux.path, path) == {EDGE: 1, (EXTERNAL_ADDRESS, EDGE[0]): 1}
    assert sum_by_path(bm.get_report(path), "taken_branches") == {"[kernel.kallsyms]_text": 1, name: 2}


def test_build_id_table_matches_module_by_file_name(bm, write_perf_data, tmp_path):
    module = write_module(tmp_path / "renamed")
    path = write_perf_data([*encode_module_records("[snd_hda]"),
                            encode_build_id_record("/lib/snd-hda.ko.xz", module.build_id, pd.KERNEL)])
    assert bm.get_edges(module.path, path) == MODULE_EDGES


def test_compressed_module_is_found_in_debug_directory(bm, write_perf_data, tmp_path):
    write_module(tmp_path / "usr/lib/debug/lib/modules/6.1/snd-hda.ko")
    path, output_path = write_perf_data(encode_module_records("/lib/modules/6.1/snd-hda.ko.zst")), tmp_path / "out"
    result = bm("convert", path, "--root", tmp_path, "-f", "propeller", "-o", output_path)
    assert read_propeller((output_path / "snd_hda.ko.pb").read_bytes()) == MODULE_EDGES
    assert "skipped [kernel.kallsyms]_text" in result.stderr


get_execution = pytest.fixture(scope="module")(source_profiles.make_execution_factory)


def read_functions(path):
    """Returns the address and the size of each function in the file at `path`, by name."""
    return {name: (int(address, 16), int(size, 16))
            for address, size, name in re.findall(r"^(\w+) (\w+) [tT] (.+)$", run_command("nm", "-S", path), re.M)}


@pytest.mark.parametrize("has_contexts", [False, True])
@pytest.mark.parametrize("kind", ["kernel", "module"])
@pytest.mark.parametrize("flags", [FS_FLAGS, (PROBE_FLAG,)], ids=["flow-sensitive", "probes"])
def test_llvm_profile_equals_that_of_the_same_code_in_a_program(bm, get_execution, tmp_path, flags, kind, has_contexts):
    execution = get_execution("clang-22", "callers.c", "-std=c23", "-DTWIN_NAME=twin_helper", "-fno-pic", "-no-pie",
                              "-mcmodel=kernel", "-gz=zlib", "-Dcold=used", LLD, *flags)
    if kind == "kernel":
        binary, bias = tmp_path / "vmlinux", KASLR_OFFSET
        link_flags = [f"-Ttext={TEXT:#x}", f"--defsym=_text={TEXT:#x}", "-emain", f"--defsym=raise={TEXT + SIZE:#x}",
                      f"--defsym=getppid={TEXT + SIZE:#x}"]
        mapping = TEXT + bias, SIZE, TEXT + bias, "[kernel.kallsyms]_text"
    else:
        binary, bias, link_flags = tmp_path / "callers.ko", MODULE_ADDRESS, ["-r"]
        mapping = MODULE_ADDRESS, SIZE, 0, "[callers]"
    run_command("ld.lld-22", *link_flags, "main.o", "twin.o", "-o", binary, cwd=execution.program.parent)
    old_functions, new_functions = read_functions(execution.program), read_functions(binary)
    addresses = {old_functions[name][0] + offset: start + offset + bias
                 for name, (start, size) in new_functions.items() for offset in range(size)}

    def translate(address):
        return addresses.get(address, MODULE_ADDRESS + 0x100_0000)

    event = STACK_EVENT if has_contexts else EVENT
    records = [event.encode_mmap(KERNEL_PID, 0, *mapping, version=1),
               event.encode_mmap(KERNEL_PID, 0, translate(0), SIZE, 0, "[other]", version=1)]
    user_records = [EVENT.encode_mmap(PID, 1, *user_mapping) for user_mapping in execution.maps]
    for chain, branches in get_stack_samples(execution):
        stack = [(translate(source), translate(target), branch_type) for source, target, branch_type in branches]
        records.append(event.encode_sample(PID, 2, stack[0][1], stack, mode=pd.KERNEL,
                                           call_chain=[pd.CONTEXT_KERNEL, *map(translate, chain)]))
        user_records.append(EVENT.encode_sample(PID, 2, chain[0], branches))
    (tmp_path / "kernel.data").write_bytes(pd.encode_recording([event], records))
    (tmp_path / "user.data").write_bytes(pd.encode_recording([EVENT], user_records))
    user_recording = write_stack_recordings(execution)[0] if has_contexts else tmp_path / "user.data"
    actual = read_profile(export_text(bm, tmp_path / "kernel.data", binary))
    assert actual == read_profile(export_text(bm, user_recording, execution.program))
    assert any("choose" in key[-1] for key in actual)
    assert any(key[-1] == "!Attributes" for key in actual) == has_contexts
