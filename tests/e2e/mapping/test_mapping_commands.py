"""Tests how `convert --target` and `report --target` select builds, and their errors and reports."""

import json
import re
import shutil

import pytest

from support.export_readers import FORMATS, read_propeller
from support.sample_recordings import EVENT
from support.single_step import run_command
from traced_builds import (AARCH64, CLANG, assert_counts_are_similar, compute_overlap, count_by_source, read_counts,
                           read_mapped_counts, read_own_counts)

UNRELATED_SOURCE = "int main(int count, char **words) { while (--count) __builtin_puts(words[count]); }"


@pytest.fixture(scope="module")
def renamed(builds):
    return builds.compile(*CLANG, "-DRENAMED")


@pytest.fixture(scope="module")
def extended(builds):
    return builds.compile(*CLANG, "-DEXTENDED")


@pytest.fixture(scope="module")
def unrelated(builds):
    return builds.compile_text(UNRELATED_SOURCE, "cc")


def record_at_path(build, path):
    """Returns a recording of `build` in which the binary has `path`."""
    return build.write_recording(f"{path.parent.name}-{path.name}.data", EVENT, build.encode_stacks(), path)


def get_mapping_report(bm, *arguments, **options):
    return bm.get_report(*arguments, **options)["target"]


@pytest.mark.parametrize("explicit_count", [0, 1, 2])
def test_builds_add_up(bm, old, edited, renamed, explicit_count):
    options = [word for build in (old, edited)[:explicit_count] for word in ("-b", build.program)]
    total = read_counts(bm, old.stacks, edited.stacks, *options, "--target", renamed.program)
    first, second = (read_mapped_counts(bm, build, renamed) for build in (old, edited))
    assert (total.branches, total.ranges) == (first.branches + second.branches, first.ranges + second.ranges)


def test_counts_of_target_itself_are_added(bm, old, edited):
    total = read_counts(bm, old.stacks, edited.stacks, "--target", edited.program)
    assert total.branches == read_mapped_counts(bm, old, edited).branches + read_own_counts(bm, edited).branches


def test_repeated_binary_option_counts_once(bm, old, edited):
    assert (read_counts(bm, old.stacks, "-b", old.program, "-b", old.program, "--target", edited.program)
            == read_mapped_counts(bm, old, edited))


def test_build_with_another_file_name_is_found(bm, old, edited, tmp_path):
    recording = record_at_path(old, tmp_path / "service")
    shutil.copy(old.program, tmp_path / "service")
    assert read_counts(bm, recording, "--target", edited.program) == read_mapped_counts(bm, old, edited)


def test_recording_without_build_ids_is_mapped(bm, old, edited):
    """The target has the file name of the profiled binary, but is not at its path."""
    assert_counts_are_similar(read_counts(bm, old.execution.stacks, "--target", edited.program),
                              read_counts(bm, edited.execution.stacks, "-b", edited.program), 0.95)


def test_missing_build_is_skipped_counted_and_named(bm, old, edited, renamed, tmp_path):
    arguments = [old.stacks, record_at_path(edited, tmp_path / "app"), "--target", renamed.program]
    result = bm("convert", *arguments, "-f", "bolt-fdata", "-o", "-")
    assert re.search(rf"skipped a profiled build: .*{tmp_path / 'app'}", result.stderr)
    assert result.stdout == bm.export_profile("bolt-fdata", old.stacks, "--target", renamed.program).decode()
    report = get_mapping_report(bm, *arguments)
    assert [build["path"] for build in report["builds"] if build["error"]] == [str(tmp_path / "app")]
    assert report["unmatched"] == pytest.approx(50, abs=5)


def test_only_build_missing_is_an_error(bm, old, edited, tmp_path):
    result = bm("convert", record_at_path(old, tmp_path / "app"), "--target", edited.program, "-o",
                tmp_path / "out.fdata", status=1)
    assert str(tmp_path / "app") in result.stderr and not list(tmp_path.iterdir())


def test_other_build_without_target_names_the_option(bm, old, edited, tmp_path):
    result = bm("convert", old.stacks, "-b", edited.program, "-o", tmp_path / "out.fdata", status=1)
    assert "--target" in result.stderr and not list(tmp_path.iterdir())


@pytest.mark.parametrize("is_explicit", [False, True])
def test_unrelated_target_is_an_error(bm, builds, old, unrelated, is_explicit, tmp_path):
    options = ["-b", old.program] if is_explicit else []
    for target, message in ((unrelated, "not a build of the same program"),
                            (builds.compile(*AARCH64), "another architecture")):
        result = bm("convert", old.stacks, *options, "--target", target.program, "-o", tmp_path / "out.fdata", status=1)
        assert message in result.stderr and not list(tmp_path.iterdir())
    result = bm("report", old.stacks, *options, "--target", unrelated.program, status=1)
    assert not result.stdout


@pytest.mark.parametrize("replaced_name", ["first", "second", "target"])
def test_output_does_not_replace_a_binary(bm, old, edited, renamed, replaced_name, tmp_path):
    originals = {"first": old.program, "second": edited.program, "target": renamed.program}
    for name, path in originals.items():
        shutil.copy(path, tmp_path / name)
    result = bm("convert", old.stacks, edited.stacks, "-b", "first", "-b", "second", "--target", "target", "-f",
                "bolt-fdata", "-o", replaced_name, cwd=tmp_path, status=1)
    assert "would replace an input" in result.stderr
    assert (tmp_path / replaced_name).read_bytes() == originals[replaced_name].read_bytes()


def test_last_binary_option_applies_without_target(bm, old, edited):
    assert (read_counts(bm, old.stacks, edited.stacks, "-b", old.program, "-b", edited.program)
            == read_own_counts(bm, edited))


@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.plain
def test_native_profile_exports_like_direct_mapping(bm, old, edited, format_name, output_path):
    options = ["--gcc", 16] if format_name == "gcov" else []
    bm("convert", old.stacks, "--target", edited.program, "-o", output_path)
    assert (bm.export_profile(format_name, output_path, "-b", edited.program, *options)
            == bm.export_profile(format_name, old.stacks, "--target", edited.program, *options) != b"")


def test_plain_propeller_profile(bm, old, edited):
    mapped = read_propeller(bm.export_profile("propeller", "--plain", old.stacks, "--target", edited.program))
    expected = bm.get_edges(edited.program, edited.stacks)
    assert compute_overlap(count_by_source(mapped), count_by_source(expected)) > 0.95


@pytest.mark.parametrize("format_name", ["bolt-preagg", "autofdo-text"])
def test_text_input_needs_its_binary(bm, old, edited, format_name, tmp_path):
    bm("convert", old.stacks, "-b", old.program, "-f", format_name, "-o", tmp_path / "input")
    assert_counts_are_similar(read_counts(bm, tmp_path / "input", "-b", old.program, "--target", edited.program),
                              read_own_counts(bm, edited), 0.9)
    result = bm("convert", tmp_path / "input", "--target", edited.program, "-o", tmp_path / "out.fdata", status=1)
    assert "specify the profiled build" in result.stderr and not (tmp_path / "out.fdata").exists()


def test_text_input_without_its_binary_names_the_options(bm, old, edited, tmp_path):
    bm("convert", old.stacks, "-b", old.program, "-o", tmp_path / "input.preagg")
    result = bm("convert", tmp_path / "input.preagg", "-b", edited.program, "-o", tmp_path / "out.fdata", status=1)
    assert "--target" in result.stderr


def test_comparison_maps_both_sides(bm, old, renamed):
    page = bm.export_profile("heatmap", old.stacks, "-b", old.program, "--target", renamed.program,
                             "--after", old.ips)
    assert page == bm.export_profile("heatmap", old.stacks, "--target", renamed.program, "--after", old.ips)
    assert b"categorize_number" in page and b"classify_value" not in page


def test_after_binary_is_not_a_target(bm, old, edited, renamed):
    arguments = [old.stacks, "-b", old.program, "--target", edited.program, "--after-binary", renamed.program]
    assert b"categorize_number" in bm.export_profile("heatmap", *arguments, "--after", renamed.stacks)
    result = bm("convert", "-f", "heatmap", "-o", "-", *arguments, "--after", old.stacks, status=1)
    assert "wrong binary" in result.stderr


def test_terminal_heatmap_shows_target(bm, old, renamed):
    assert (bm("report", old.stacks, "--target", renamed.program, "--heatmap").stdout
            == bm("report", renamed.stacks, "-b", renamed.program, "--heatmap").stdout != "")


def test_report_of_unchanged_code_is_exact(bm, old):
    report = get_mapping_report(bm, old.stacks, "--target", old.program, "--min-matched", 100)
    assert (report["exact"], report["passed"], report["unmatched_functions"]) == (100, True, [])


def test_report_names_hottest_unmatched_functions(bm, old, extended):
    arguments = [extended.stacks, "--target", old.program]
    report = get_mapping_report(bm, *arguments)
    assert report["exact"] + report["approximate"] + report["unmatched"] == pytest.approx(100, abs=0.001)
    assert report["matched"] + report["unmatched"] == pytest.approx(100, abs=0.001)
    assert report["exact"] > 50 and 2 < report["unmatched"] < 30
    assert (report["build_id"], report["builds"][0]["build_id"]) == (old.build_id, extended.build_id)
    functions = report["unmatched_functions"]
    shares = [function["share"] for function in functions]
    assert shares == sorted(shares, reverse=True) and sum(shares) == pytest.approx(report["unmatched"], abs=0.1)
    assert [function["state"] for function in functions if "added_function" in json.dumps(function)] == ["missing"]
    assert get_mapping_report(bm, *arguments, "--top", 1)["unmatched_functions"] == functions[:1]
    text = bm("report", *arguments).stdout
    assert re.search(rf"{report['exact']:.2f}% +{report['approximate']:.2f}% +{report['unmatched']:.2f}%", text)
    assert re.search(r"% +missing +added_function\(", text)


def test_min_matched_sets_exit_status(bm, old, extended):
    arguments = [extended.stacks, "--target", old.program]
    matched = get_mapping_report(bm, *arguments)["matched"]
    assert get_mapping_report(bm, *arguments, "--min-matched", matched)["passed"]
    assert not get_mapping_report(bm, *arguments, "--min-matched", matched + 0.01, status=1)["passed"]
    result = bm("report", *arguments, "--min-matched", 100, status=1)
    assert "below the minimum of 100%" in result.stderr and "Unmatched" in result.stdout


@pytest.mark.parametrize("options", [["--min-matched", 0], ["--min-matched", 50, "-b", "app"],
                                     ["--min-matched", 101, "--target", "app"],
                                     ["--min-matched", 50, "--target", "app", "--heatmap"]])
def test_invalid_min_matched_is_a_usage_error(bm, options):
    assert "--min-matched" in bm("report", "input", *options, status=2).stderr


def test_names_with_control_characters_stay_text(bm, old, extended, require_tool, tmp_path):
    name, target = 'added\x1b[31m"\nline', tmp_path / "new\x1b[2Japp"
    run_command(require_tool("llvm-objcopy-22"), f"--redefine-sym=_Z14added_functionm={name}", extended.program,
                tmp_path / "profiled")
    shutil.copy(old.program, target)
    arguments = [extended.stacks, "-b", tmp_path / "profiled", "--target", target]
    result = bm("report", *arguments, "--min-matched", 100, status=1)
    assert "\x1b" not in result.stdout + result.stderr and re.search(r"missing +added.*line", result.stdout)
    assert any(name in function.values() for function in get_mapping_report(bm, *arguments)["unmatched_functions"])
