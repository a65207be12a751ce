"""Counts by calling context: from recordings, through sums and stores, to another build."""

import functools
import random
import re
from collections import Counter

import pytest

from support import perf_data_builder as pd
from support.sample_recordings import EVENT, PID
from traced_builds import compute_overlap
from traced_stacks import EXTERNAL, STACK_DEPTH, STACK_EVENT, StackTrace, compile_contexts, read_pprof_stacks

CONTEXTS_MAX = 262_144


@pytest.fixture(scope="module")
def trace_build(builds):
    return functools.cache(lambda *flags: StackTrace(compile_contexts(builds, *flags)))


@pytest.fixture(scope="module")
def trace(trace_build):
    return trace_build()


@pytest.fixture(scope="module")
def recording(trace):
    return trace.write_samples(trace.program.with_name("typed.data"))


def read_stacks(bm, trace, *arguments):
    return read_pprof_stacks(bm.export_profile("pprof", "-b", trace.program, *arguments))


def list_frames(trace):
    return sorted({frame for stack in trace.stacks for frame in stack if trace.is_internal(frame.call_site)})


def count_by_function(build, stacks):
    """Returns `stacks` with the names of functions instead of addresses."""
    counts = Counter()
    for stack, count in stacks.items():
        counts[tuple(next((name for name, addresses in build.symbols.items() if address in addresses), None)
                     for address in stack)] += count
    return counts


def test_hardware_samples_have_their_true_stacks(bm, trace, recording):
    expected = trace.count_stacks(start + STACK_DEPTH - 1 for start in trace.starts)
    assert any(EXTERNAL in stack[1:] for stack in expected) and any(stack[0] == EXTERNAL for stack in expected)
    assert read_stacks(bm, trace, recording) == expected
    assert bm.get_report(recording)["call_stacks"] == len(trace.starts)


def test_walks_have_the_stacks_of_their_starts(bm, trace, tmp_path):
    assert read_stacks(bm, trace, trace.write_walks(tmp_path / "walks.data")) == trace.count_stacks(trace.starts)


def test_each_caller_has_its_own_counts(bm, trace, recording):
    text = bm.export_profile("llvm", "-b", trace.program, recording).decode()
    bodies = dict(re.findall(r"^ +\d+: (run_additions|run_multiplications):\d+\n((?: {3,}.*\n)+?)(?=  \d| {1,2}!)",
                             text, re.M))
    assert "add_value" in bodies["run_additions"] and "multiply_value" not in bodies["run_additions"], text
    assert "multiply_value" in bodies["run_multiplications"] and "add_value" not in bodies["run_multiplications"], text


def test_branch_types_do_not_change_the_result(bm, trace, recording, tmp_path, output_path):
    bm("convert", trace.write_samples(tmp_path / "untyped.data", has_types=False), "-o", output_path)
    expected = bm.export_profile("llvm", "-b", trace.program, recording)
    assert bm.export_profile("llvm", "-b", trace.program, output_path) == expected


@pytest.mark.threaded
@pytest.mark.parametrize("has_types", [True, False], ids=["typed", "untyped"])
def test_long_recording_is_independent_of_the_thread_count(bm, trace, tmp_path, has_types):
    samples = trace.encode_samples(trace.starts, has_types) * (40_000 // len(trace.starts))
    path = tmp_path / "long.data"
    path.write_bytes(pd.encode_recording([STACK_EVENT], [*trace.encode_mappings(STACK_EVENT), *samples]))
    assert bm.export_profile("profile", path, "-j1") == bm.export_profile("profile", path, "-j4")


def test_contexts_add_up_across_hosts(bm, trace, recording, tmp_path):
    parts = [tmp_path / f"host{index}.bmprof" for index in range(3)]
    for index, part in enumerate(parts):
        bm("convert", trace.write_samples(tmp_path / "host.data", trace.starts[index::3], bias=index << 24), "-o", part)
    assert bm.export_profile("profile", *parts) == bm.export_profile("profile", recording)


def test_store_keeps_contexts(bm, trace, recording, service):
    service.ingest_recording(recording)
    assert read_stacks(bm, trace, service.store) == read_stacks(bm, trace, recording)
    expected = bm.export_profile("llvm", "-b", trace.program, recording)
    assert bm.export_profile("llvm", "-b", trace.program, service.store) == expected


def test_samples_without_stacks_scale_the_contexts(bm, trace, recording, tmp_path):
    samples = [EVENT.encode_sample(PID, 9, branches[0][1], branches)
               for start in trace.starts for branches in [trace.branches[start:start + STACK_DEPTH][::-1]]]
    plain, copy = tmp_path / "plain.data", tmp_path / "copy.data"
    plain.write_bytes(pd.encode_recording([EVENT], [*trace.encode_mappings(EVENT), *samples]))
    copy.write_bytes(recording.read_bytes())
    assert read_stacks(bm, trace, recording, plain) == read_stacks(bm, trace, recording, copy)
    expected = bm.export_profile("llvm", "-b", trace.program, recording, copy)
    assert bm.export_profile("llvm", "-b", trace.program, recording, plain) == expected
    expected = bm.export_profile("bolt-preagg", "-b", trace.program, plain)
    assert bm.export_profile("bolt-preagg", "-b", trace.program, recording) == expected


def test_stack_ends_at_an_invalid_frame(bm, trace, write_perf_data):
    inner, outer = list_frames(trace)[:2]
    ip = trace.build.symbols["add_value"].start
    user_chains = [[ip, inner.return_address, invalid, outer.return_address] for invalid in (ip + 1, 8, 2**63 + 8)]
    chains = [[pd.CONTEXT_USER, *chain] for chain in user_chains]
    chains.append([pd.CONTEXT_KERNEL, 2**63 + 8, 2**63 + 16, pd.CONTEXT_USER, ip, inner.return_address])
    samples = [STACK_EVENT.encode_sample(PID, 9, ip, call_chain=chain) for chain in chains]
    path = write_perf_data([*trace.encode_mappings(STACK_EVENT), *samples], [STACK_EVENT])
    assert read_stacks(bm, trace, path) == {(ip, inner.call_site): len(chains)}


def test_cold_contexts_merge_into_shorter_ones(bm, trace, write_perf_data, output_path):
    rng = random.Random(1)
    frames = list_frames(trace)
    ip = trace.build.symbols["add_value"].start
    stacks = [rng.choices(frames, k=120) for _ in range(2 * CONTEXTS_MAX // 120)]
    stacks += [stacks[-1]] * 10
    samples = [STACK_EVENT.encode_sample(PID, 9, ip, call_chain=[ip, *(frame.return_address for frame in stack)])
               for stack in stacks]
    bm("convert", write_perf_data([*trace.encode_mappings(STACK_EVENT), *samples], [STACK_EVENT]), "-o", output_path)
    stored = read_stacks(bm, trace, output_path)
    expected = [(ip, *(frame.call_site for frame in stack)) for stack in stacks]
    assert stored[expected[-1]] == 11 and {len(stack) - 1 for stack in stored} == {120, 8}
    assert Counter(stack[:9] for stack in stored.elements()) == Counter(stack[:9] for stack in expected)
    assert len({stack[-depth:] for stack in stored for depth in range(1, len(stack))}) <= CONTEXTS_MAX


@pytest.mark.parametrize("format_name", ["llvm", "pprof"])
def test_mapping_to_the_same_build_changes_nothing(bm, trace, recording, format_name):
    arguments = (format_name, recording, "-b", trace.program)
    direct, mapped = bm.export_profile(*arguments), bm.export_profile(*arguments, "--target", trace.program)
    assert mapped == direct if format_name == "llvm" else read_pprof_stacks(mapped) == read_pprof_stacks(direct)


@pytest.mark.parametrize(("old_flags", "new_flags"), [([], ["-DEDITED"]), ([], ["-DINLINED"]), (["-DINLINED"], [])],
                         ids=["edited", "inlined", "outlined"])
def test_mapped_stacks_are_those_of_the_target(bm, trace_build, tmp_path, old_flags, new_flags):
    old, new = trace_build(*old_flags), trace_build(*new_flags)
    path = old.write_samples(tmp_path / "old.data", range(len(old.branches) - STACK_DEPTH))
    mapped = read_stacks(bm, old, path, "--target", new.program)
    expected = new.count_stacks(range(len(new.branches)))
    assert compute_overlap(count_by_function(new.build, mapped), count_by_function(new.build, expected)) > 0.95
    assert {stack[1:] for stack in mapped} == {stack[1:] for stack in expected}
