"""The hardware source, with a fake sysfs in a mount namespace and cpu-clock substituted for the branch counter."""

import os
import platform
import re
import subprocess
import sys
from typing import NamedTuple

import pytest

pytestmark = [pytest.mark.threaded, pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64")]

CORE_TYPE, ATOM_TYPE = 4, 10
BRANCH_TYPE_SAVE = 1 << 16
BUSY_LOOP_COMMAND = [sys.executable, "-c", "import os\nwhile os.times().user < 1.5: sum(range(100000))"]


class OpenRequest(NamedTuple):
    type: int
    cpu: int
    freq: int
    period: int
    exclude_guest: int
    sig_data: int
    branch_sample_type: int


class FakeHost:
    """Simulates a hybrid CPU with offline efficiency cores, and overrides kernel.perf_event_max_sample_rate."""

    def __init__(self, directory, library):
        self.library, self.log_path, self.rate_limit_path = library, directory / "requests", directory / "rate_limit"
        self.rate_limit_path.write_text("100000\n")
        for name, pmu_type, cpus in (("cpu_atom", ATOM_TYPE, ""), ("cpu_core", CORE_TYPE, "0-4095")):
            (directory / "pmus" / name / "caps").mkdir(parents=True)
            for file_name, value in (("type", pmu_type), ("cpus", cpus), ("caps/branches", 32)):
                (directory / "pmus" / name / file_name).write_text(f"{value}\n")
        script = ('mount --bind "$0/pmus" /sys/bus/event_source/devices && '
                  'mount --bind "$0/rate_limit" /proc/sys/kernel/perf_event_max_sample_rate && exec "$@"')
        self.namespace_prefix = ["unshare", "--mount", "sh", "-c", script, directory]

    def get_prefix(self, has_stacks=True):
        return [*self.namespace_prefix, "env", f"LD_PRELOAD={self.library}", f"FAKE_PMU_LOG={self.log_path}",
                f"ASAN_OPTIONS={os.environ.get('ASAN_OPTIONS', '')}:verify_asan_link_order=0",
                *["FAKE_PMU_STACKS=1"] * has_stacks]

    def read_requests(self):
        return [OpenRequest(*map(int, line.split())) for line in self.log_path.read_text().splitlines()]


@pytest.fixture
def host(sampling_privileges, compile_program, tmp_path):
    fake = FakeHost(tmp_path, compile_program("collector/fake_pmu.c", "-shared", "-fPIC"))
    if subprocess.run([*fake.namespace_prefix, "true"], capture_output=True, check=False).returncode:
        pytest.skip("cannot mount in a namespace")
    return fake


def test_fixed_period_changes_preserve_total_weight(bm, service, host, output_path):
    """The fake PMU counts at 2.5 times the nominal branch rate, so the base period would exceed the budget."""
    stderr = service.start_process("record", "--overhead", 1, "-o", output_path, "--", *BUSY_LOOP_COMMAND,
                                   prefix=host.get_prefix()).wait_for_exit()
    requests, report = host.read_requests(), bm.get_report(output_path)
    assert {(request.type, request.freq, request.period % 2, request.exclude_guest, request.sig_data)
            for request in requests} == {(CORE_TYPE, 0, 1, 1, 0)}
    assert report["source"] == "hardware" and report["repeated_samples"] > report["samples"] / 4
    # The bounds are wide because cpu-clock includes steal time and preemption, which user time excludes.
    assert 1.1 < report["samples"] * requests[-1].period / 1e9 < 2.2
    empty_count, sample_count = map(int, re.search(r"(\d+) of (\d+) hardware samples had no branch", stderr).groups())
    assert empty_count == sample_count == report["samples"] - report["repeated_samples"]


def test_call_stacks_request_branch_types(bm, service, host, target_program, output_path):
    for options in ([], ["--call-stacks"]):
        service.start_process("record", *options, "-F", 500, "-o", output_path, target_program, "spin",
                              prefix=host.get_prefix()).wait_for_exit()
        report = bm.get_report(output_path)
        assert bool(host.read_requests()[-1].branch_sample_type & BRANCH_TYPE_SAVE) == bool(options)
        assert (report["source"], report["call_stacks"]) == ("hardware", report["samples"] * len(options))


def test_pmu_without_stacks_falls_back_to_walker(bm, service, host, target_program, output_path):
    prefix = host.get_prefix(has_stacks=False)
    stderr = service.start_process("record", "-o", output_path, target_program, "spin", prefix=prefix).wait_for_exit()
    assert "self-test produced no branch stack" in stderr
    assert bm.get_report(output_path)["source"] == "walk"
    recorder = service.start_process("record", "--source", "hardware", "-o", output_path, "true", prefix=prefix)
    assert "self-test" in recorder.wait_for_exit(1)


@pytest.mark.parametrize("has_stacks, expected_source", [(True, "hardware"), (False, "walk")])
def test_doctor_agrees_with_self_test(service, host, tmp_path, has_stacks, expected_source):
    with open(tmp_path / "stdout", "w") as stdout:
        service.start_process("doctor", prefix=host.get_prefix(has_stacks), stdout=stdout).wait_for_exit()
    assert f"--source {expected_source}" in (tmp_path / "stdout").read_text().splitlines()[-1]


def test_lowered_rate_limit_increases_period(bm, service, host, output_path):
    command = ["sh", "-c", 'echo 200 >"$0" && exec "$@"', host.rate_limit_path, *BUSY_LOOP_COMMAND]
    stderr = service.start_process("record", "--source", "ip", "-F", 1000, "-o", output_path, "--", *command,
                                   prefix=host.namespace_prefix).wait_for_exit()
    report = bm.get_report(output_path)
    assert "perf_event_max_sample_rate was lowered to 200" in stderr
    assert report["repeated_samples"] > report["samples"] / 4 and 1100 < report["samples"] < 2200
