"""Sample sources, the overhead budget and walk statistics. Only processes that a test has started are sampled."""

import struct
import subprocess

import pytest

from support import perf_data_builder
from support.live_targets import requires_x86_64

ATTR_MAGIC, WALK_SOURCE, REPEAT_FLAG = 0x6C6C696D62000000, 2, 1
FULL_DEPTH, SYSTEM_CALL = 1, 5

SOURCES = ["ip", pytest.param("walk", marks=requires_x86_64)]


def write_walks(path, magic, walks):
    """Writes a recording whose attr has the value `magic`. Each item of `walks` is (depth, end reason, flags)."""
    samples = [perf_data_builder.Walk(0x1100, [(0x1200, 0x1100)] * depth, end, None, flags)
               for depth, end, flags in walks]
    mmap_record = perf_data_builder.WALK_EVENT.encode_mmap(7, 1, 0x1000, 0x1000, 0, "/opt/app")
    path.write_bytes(perf_data_builder.encode_walks(mmap_record, samples, 7, magic))
    return path


WALKS = [(128, FULL_DEPTH, 0), (128, FULL_DEPTH, REPEAT_FLAG), (3, SYSTEM_CALL, 0), (0, SYSTEM_CALL, 0), (3, 255, 0)]


def test_report_includes_walk_statistics(bm, tmp_path, output_path):
    bm("convert", write_walks(tmp_path / "walks.data", ATTR_MAGIC + WALK_SOURCE, WALKS), "-o", output_path)
    report = bm.get_report(output_path)
    expected = {"source": "walk", "samples": 5, "branch_entries": 262, "walks": 4, "walk_branches": 134,
                "repeated_samples": 1, "mean_depth": 33.5, "walk_ends": {"full_depth": 1, "system_call": 2}}
    assert {key: report[key] for key in expected} == expected
    assert report["binaries"][0]["taken_branches"] == 262
    text = " ".join(bm("report", output_path).stdout.split())
    assert "Repeated 1" in text and "Mean depth 33.5" in text and "2 at a system call" in text


def test_raw_sample_data_without_magic_is_ignored(bm, tmp_path):
    path = write_walks(tmp_path / "other.data", 0, WALKS)
    report = bm.get_report(path)
    assert [report[key] for key in ("walks", "repeated_samples", "mean_depth", "walk_ends")] == [0, 0, 0, {}]
    assert "Mean depth" not in bm("report", path).stdout


@pytest.mark.parametrize("args, expected_error", [
    (["record", "--overhead", "0", "true"], "--overhead takes"),
    (["record", "--overhead", "101", "true"], "--overhead takes"),
    (["record", "--overhead", "nan", "true"], "--overhead takes"),
    (["record", "--overhead", "1", "-F", "99", "true"], "only one of"),
    (["collect", "--ring", "r", "--replay", "x", "--overhead", "1"], "--replay takes no"),
])
def test_usage_error_is_reported(bm, tmp_path, args, expected_error):
    assert expected_error in bm(*args, cwd=tmp_path, status=2).stderr


@pytest.mark.threaded
@pytest.mark.parametrize("source, args, period", [
    ("ip", ["-F", 500], 2_000_000),
    ("ip", ["--overhead", 2], 1_000_000),
    pytest.param("walk", ["--overhead", 5], 1_000_000, marks=requires_x86_64),
])
def test_every_sample_has_base_period(bm, target_program, output_path, tmp_path, source, args, period):
    raw_path = tmp_path / "perf.data"
    bm("record", "--source", source, *args, "-o", output_path, "--raw", raw_path, "--", target_program, "spin", "spin",
       "spin")
    samples = [body for record_type, body in perf_data_builder.split_records(raw_path.read_bytes())
               if record_type == perf_data_builder.SAMPLE]
    assert {struct.unpack_from("<Q", body, 24)[0] for body in samples} == {period}
    report = bm.get_report(output_path)
    assert report["source"] == source
    assert report["repeated_samples"] == sum(body[37] & REPEAT_FLAG for body in samples)
    assert report["walks"] == (report["samples"] - report["repeated_samples"] if source == "walk" else 0)


@requires_x86_64
def test_walk_ends_before_next_tick(bm, sampling_privileges, compile_program, output_path):
    """A walk that outlasts the period of 100 us makes the kernel suspend the timer. The program has 3,000 periods."""
    bm("record", "--source", "walk", "-F", 10000, "-o", output_path, "--", compile_program("collector/straight_line.c"))
    report = bm.get_report(output_path)
    assert report["walk_ends"]["time_limit"] > report["walks"] / 2
    assert report["walks"] > 1500


@pytest.mark.threaded
def test_increased_period_produces_repeated_samples(bm, target_program, output_path):
    """The collector's fixed cost alone exceeds a budget of 0.05%, so the period must exceed the base period."""
    bm("record", "--source", "ip", "--overhead", 0.05, "-o", output_path, "--", target_program, *["spin"] * 20)
    assert bm.get_report(output_path)["repeated_samples"]


@pytest.mark.threaded
@pytest.mark.parametrize("source", SOURCES)
def test_perf_reads_every_sample_and_branch(bm, require_tool, target_program, output_path, tmp_path, source):
    raw_path = tmp_path / "perf.data"
    bm("record", "--source", source, "-o", output_path, "--raw", raw_path, "--", target_program, "spin")
    command = [require_tool("perf"), "script", "-i", raw_path, "-F", "ip,brstack" if source == "walk" else "ip"]
    script = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    report = bm.get_report(output_path)
    assert (len(script.splitlines()), script.count("/P/")) == (report["samples"], report["branch_entries"])


@requires_x86_64
@pytest.mark.threaded
def test_command_is_traced_without_privileges(bm, require_tool, target_program, output_path):
    prefix = [require_tool("setpriv"), "--bounding-set=-all", "--inh-caps=-all"]
    result = bm("record", "-o", output_path, "--", target_program, "spin", prefix=prefix)
    assert result.stderr.count("sampled with ptrace") == 1
    report = bm.get_report(output_path)
    assert report["source"] == "walk" and report["walk_branches"]
