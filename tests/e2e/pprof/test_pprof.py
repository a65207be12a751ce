"""-f pprof for C and C++ programs: its stacks against llvm-symbolizer, and `go tool pprof` as its viewer."""

import re
from collections import Counter
from urllib.parse import urlsplit

import pytest

from pprof.pprof_tools import (EXTERNAL_FRAME, STACK_EVENT, Frame, Profile, run_go, symbolize_stacks, trace_stacks,
                               write_stack_recording)
from support import perf_data_builder as pd
from support import source_profiles
from support.elf_builder import TEXT, write_binary
from support.http_client import HttpClient
from support.sample_recordings import BIAS, OTHER_BIAS, PID
from support.single_step import run_command

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def get_execution(require_tool, stepper, tmp_path_factory):
    return source_profiles.make_execution_factory(require_tool, stepper, tmp_path_factory)


@pytest.fixture
def traced(get_execution, tmp_path):
    """A traced C++ program. Its attribute `call_stacks` is a recording with a call stack for each branch."""
    execution = get_execution("clang++-22", "nested.cpp", "-gsplit-dwarf")
    execution.call_stacks = write_stack_recording(execution, trace_stacks(execution), tmp_path / "stacks.data")
    return execution


def sum_by_function(stacks):
    """Returns the flat and the cumulative count of each function name."""
    flat, cumulative = Counter(), Counter()
    for stack, count in stacks.items():
        flat[stack[0].name] += count
        cumulative += dict.fromkeys((frame.name for frame in stack), count)
    return flat, cumulative


def test_stacks_equal_those_of_llvm_symbolizer(bm, require_tool, traced):
    profile = Profile(bm.export_profile("pprof", traced.call_stacks, "-b", traced.program))
    expected = symbolize_stacks(require_tool("llvm-symbolizer-22"), traced, trace_stacks(traced))
    assert profile.types == ["cpu"] and profile.default_type == "cpu"
    assert max(map(len, expected)) >= 4
    assert profile.stacks["cpu"] == expected
    assert profile.binary_path == str(traced.program)
    assert f"Build ID: {profile.build_id}\n" in run_command("readelf", "-n", traced.program)
    mangled = sorted(name for name in profile.display_names if name.startswith("_Z"))
    assert mangled and [profile.display_names[name] for name in mangled] == run_command(
        "c++filt", "--no-verbose", *mangled).splitlines()


def test_samples_without_stacks_have_inlined_frames(bm, require_tool, get_execution):
    execution = get_execution("gcc", "deep_inlining.c")
    samples = [(execution.branches[end - 1][1],) for end in range(32, len(execution.branches), 13)]
    expected = symbolize_stacks(require_tool("llvm-symbolizer-22"), execution, samples)
    assert max(map(len, expected)) >= 3
    for recording in (execution.stacks, execution.ips):
        assert Profile(bm.export_profile("pprof", recording, "-b", execution.program)).stacks["cpu"] == expected


def test_output_does_not_depend_on_thread_count(bm, traced):
    assert len({bm.export_profile("pprof", traced.call_stacks, "-b", traced.program, "-j", count)
                for count in (1, 2, 7)}) == 1


def test_symbols_replace_missing_dwarf(bm, traced, tmp_path):
    run_command("strip", "--strip-debug", traced.program, "-o", tmp_path / "app")
    expected = Profile(bm.export_profile("pprof", traced.stacks, "-b", traced.program)).stacks["cpu"]
    outermost = Counter()
    for stack, count in expected.items():
        outermost[Frame(stack[-1].name), ] += count
    traced.program.rename(tmp_path / "unstripped")
    try:
        assert Profile(bm.export_profile("pprof", traced.stacks, "-b", tmp_path / "app")).stacks["cpu"] == outermost
    finally:
        (tmp_path / "unstripped").rename(traced.program)


def test_other_binaries_are_one_frame_and_names_are_escaped(bm, lib, write_perf_data, tmp_path):
    app = write_binary(tmp_path / "app", symbols={"main": TEXT.address, "bad\x1bname": TEXT.address + 0x100})
    image = bytearray(app.path.read_bytes())
    image[TEXT.offset:TEXT.offset + 2] = b"\xff\xd0"  # call *%rax
    app.path.write_bytes(image.replace(b"bad\x1bname", b"bad\x1bn\xffme"))
    caller, callback, external = BIAS + TEXT.address + 2, BIAS + TEXT.address + 0x100, OTHER_BIAS + TEXT.address + 8
    records = [app.encode_mappings(STACK_EVENT, PID, 1, BIAS), lib.encode_mappings(STACK_EVENT, PID, 1, OTHER_BIAS)]
    for chain in ([callback, external, external + 8, caller], [external, caller], [external, caller]):
        records.append(STACK_EVENT.encode_sample(PID, 2, chain[0], call_chain=[pd.CONTEXT_USER, *chain]))
    profile = Profile(bm.export_profile("pprof", write_perf_data(records, [STACK_EVENT]), "-b", app.path))
    assert profile.stacks["cpu"] == {(Frame(r"bad\x1bn\xffme"), EXTERNAL_FRAME, Frame("main")): 1,
                                     (EXTERNAL_FRAME, Frame("main")): 2}


def test_profile_without_ip_samples_is_refused(bm, traced, tmp_path):
    bm("convert", traced.stacks, "-b", traced.program, "-f", "propeller", "--plain", "-o", tmp_path / "branches.pb")
    result = bm("convert", tmp_path / "branches.pb", "-b", traced.program, "-o", tmp_path / "out.pprof", status=1)
    assert "no IP samples" in result.stderr and not (tmp_path / "out.pprof").exists()


def test_go_tool_pprof_reads_from_server(bm, service, traced, tmp_path):
    profile = Profile(bm.export_profile("pprof", traced.call_stacks, "-b", traced.program))
    service.ingest_recording(traced.call_stacks)
    client = HttpClient(service.start_server("--listen", 0))
    token = client.headers["Authorization"].removeprefix("Bearer ")
    (key,) = (binary["key"] for binary in client.get_binaries() if binary["path"] == str(traced.program))
    url = f"http://pprof:{token}@{urlsplit(client.url).netloc}/profiles/{key}?format=pprof"
    table = run_go("tool", "pprof", "-top", "-nodefraction=0", url, variables={"PPROF_TMPDIR": str(tmp_path)})
    client.server.stop()
    rows = re.findall(r"^ *(\d+) +\S+% +\S+% +(\d+) +\S+% +(.+?)(?: \((?:partial-)?inline\))?$", table, re.M)
    flat, cumulative = sum_by_function(profile.stacks["cpu"])
    assert len(rows) > 3 and {name: (int(own), int(total)) for own, total, name in rows} == {
        profile.display_names[name]: (flat[name], count) for name, count in cumulative.items()}
