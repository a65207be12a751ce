"""Live recording with `record` and `collect`. Only processes that a test has started are sampled."""

import contextlib
import os
import platform
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from support import perf_data_builder
from support.live_targets import assert_binaries_sampled, read_build_id, start_target
from support.service import wait_until

pytestmark = pytest.mark.threaded

CAN_WALK = platform.machine() == "x86_64"
UNUSED_PID = 2**31 - 1  # above PID_MAX_LIMIT


@pytest.fixture(scope="session")
def other_program(compile_program):
    """The same program with another build ID."""
    return compile_program("collector/live_target.c", "-pthread", "-ldl", "-O1", "-no-pie", name="live other")


@pytest.fixture(scope="session")
def library(compile_program):
    return compile_program("collector/live_library.c", "-shared", "-fPIC", name="liblive.so")


@pytest.fixture
def namespace_prefix(require_tool):
    command = [require_tool("unshare"), "--pid", "--fork", "--kill-child", "--mount-proc"]
    if subprocess.run([*command, "true"], check=False).returncode:
        pytest.skip("cannot create PID and mount namespaces")
    return command


@pytest.fixture
def cgroup():
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    roots = [Path(mount[1]) for mount in mounts if mount[2] == "cgroup2" and os.access(mount[1], os.W_OK)]
    if not roots:
        pytest.skip("no writable cgroup v2 hierarchy")
    group = roots[0] / f"branchmill-test-{os.getpid()}"
    (group / "inner").mkdir(parents=True)
    yield group
    wait_until(lambda: "populated 0" in (group / "cgroup.events").read_text())
    (group / "inner").rmdir()
    group.rmdir()


def resume_and_wait(process):
    """Closes the stdin of `process` to unblock its `wait` step, and asserts that it exits with status 0."""
    process.stdin.close()
    assert process.wait(60) == 0


def is_sampling(pid):
    """Returns whether the ring of process `pid` has a nonzero head. head advances only after sampling starts."""
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            if ".ring" in os.readlink(link):
                with open(link, "rb") as ring:
                    return any(ring.read(72)[64:])
    return False


@contextlib.contextmanager
def run_recorder(bm, *args, stop_signal=None):
    """Runs the with block while branchmill samples. Then sends `stop_signal`, if any, and asserts exit status 0."""
    # Under the default budget, the number of samples in a short run depends on the collector's startup time.
    command = [bm.path, *map(str, args), "-F", "999"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until(lambda: process.poll() is not None or is_sampling(process.pid))
            yield process
            if stop_signal:
                process.send_signal(stop_signal)
            stderr = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    bm.check_result(subprocess.CompletedProcess(command, process.returncode, None, stderr))


def assert_default_source_used(bm, result, profile, binary):
    """Asserts that `profile` was recorded through BPF, with branches if the architecture supports them."""
    assert "libbpf" not in result.stderr and "ptrace" not in result.stderr
    report = assert_binaries_sampled(bm, profile, binary)
    assert report["source"] in ("hardware", "walk" if CAN_WALK else "ip")
    assert bool(report["branch_entries"]) == (report["source"] != "ip")


@pytest.mark.parametrize("steps", ["spin", "thread", "fork", "split split thread", "leave spin"])
def test_command_is_sampled_with_default_source(bm, target_program, output_path, steps):
    result = bm("record", "-o", output_path, "--", target_program, *steps.split())
    assert_default_source_used(bm, result, output_path, target_program)


def test_attached_process_is_sampled_with_default_source(bm, target_program, output_path):
    with start_target(target_program, "busy", "ready", "wait") as process:
        result = bm("record", "-p", process.pid, "-d", 1, "-o", output_path)
    assert_default_source_used(bm, result, output_path, target_program)


@pytest.mark.parametrize("source", ["auto", "ip"])
def test_sampling_follows_exec_and_dlopen(bm, target_program, other_program, library, output_path, source):
    bm("record", "--source", source, "-o", output_path, "--", target_program, "spin", "exec", other_program, "spin",
       "load", library)
    report = assert_binaries_sampled(bm, output_path, target_program, other_program, library)
    assert str(other_program) in [row["path"] for row in report["binaries"]]


def test_non_target_process_is_excluded(bm, target_program, other_program, tmp_path):
    with start_target(other_program, "busy", "ready", "wait"):
        bm("record", "--raw", "raw.data", "--", target_program, "spin", cwd=tmp_path)
    assert_binaries_sampled(bm, tmp_path / "branchmill.bmprof", target_program, excluded=[other_program])
    assert bytes(other_program) not in (tmp_path / "raw.data").read_bytes()


def test_attach_follows_threads_forks_and_dlopen(bm, target_program, library, output_path):
    with start_target(target_program, "busy", "ready", "wait", "fork", "thread", "split", "load", library) as process:
        with run_recorder(bm, "record", "-p", process.pid, "-o", output_path):
            resume_and_wait(process)
    assert_binaries_sampled(bm, output_path, target_program, library)


@pytest.mark.parametrize("steps", ["split split", "leave"], ids=["descendants", "leader has exited"])
def test_attach_finds_existing_descendants_and_threads(bm, target_program, output_path, steps):
    with start_target(target_program, *steps.split(), "ready", "wait", "spin") as process:
        with run_recorder(bm, "record", "-p", process.pid, "-o", output_path):
            resume_and_wait(process)
    assert_binaries_sampled(bm, output_path, target_program)


def test_attach_accepts_list_of_tid_and_pid(bm, target_program, other_program, output_path):
    with (start_target(target_program, "busy", "ready", "wait", "spin") as first,
          start_target(other_program, "ready", "wait", "spin") as second):
        thread = next(tid for tid in os.listdir(f"/proc/{first.pid}/task") if int(tid) != first.pid)
        with run_recorder(bm, "record", "-p", f"{thread},{second.pid}", "-o", output_path):
            resume_and_wait(first)
            resume_and_wait(second)
    assert_binaries_sampled(bm, output_path, target_program, other_program)


def test_deleted_binaries_are_sampled(bm, target_program, library, output_path, tmp_path):
    program, plugin = (shutil.copy(path, tmp_path) for path in (target_program, library))
    with start_target(program, "load", plugin, "ready", "wait", "spin", "load", plugin) as process:
        os.unlink(program)
        os.unlink(plugin)
        with run_recorder(bm, "record", "-p", process.pid, "-o", output_path):
            resume_and_wait(process)
    assert_binaries_sampled(bm, output_path, target_program, library)


def test_target_in_other_namespaces_is_sampled(bm, target_program, library, namespace_prefix, output_path, tmp_path):
    mount_point = tmp_path / "private"
    mount_point.mkdir()
    script = 'mount -t tmpfs none "$0" && cp "$1" "$0/a" && cp "$2" "$0/b" && exec "$0/a" ready wait fork load "$0/b"'
    # The files disappear with the namespace, so the target outlives the recording.
    script += " ready wait"
    with start_target(*namespace_prefix, "sh", "-c", script, mount_point, target_program, library) as process:
        assert not list(mount_point.iterdir())
        with run_recorder(bm, "record", "-p", process.pid, "-o", output_path, stop_signal=signal.SIGINT):
            os.write(process.stdin.fileno(), b"x")
            assert process.stdout.readline() == b"ready\n"
    assert_binaries_sampled(bm, output_path, target_program, library)


def test_only_cgroup_members_are_sampled(bm, cgroup, target_program, other_program, library, compile_program,
                                         output_path):
    non_target_program = compile_program("collector/live_target.c", "-pthread", "-ldl", "-Os")
    cgroup_prefix = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', cgroup / "inner/cgroup.procs"]
    with (start_target(*cgroup_prefix, target_program, "ready", "wait", "spin") as member_process,
          start_target(target_program, "load", library, "ready", "wait", *["load", library] * 5) as migrated_process,
          start_target(non_target_program, "busy", "ready", "wait"),
          run_recorder(bm, "record", "--cgroup", cgroup, "-o", output_path, stop_signal=signal.SIGTERM)):
        resume_and_wait(member_process)
        (cgroup / "cgroup.procs").write_text(str(migrated_process.pid))
        resume_and_wait(migrated_process)
        subprocess.run([*cgroup_prefix, other_program, "spin"], check=True)
    assert_binaries_sampled(bm, output_path, target_program, other_program, library, excluded=[non_target_program])


def test_recreated_cgroup_is_sampled(bm, cgroup, target_program, other_program, output_path):
    group = cgroup / "inner"
    cgroup_prefix = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', group / "cgroup.procs"]
    with run_recorder(bm, "record", "--cgroup", group, "-o", output_path, stop_signal=signal.SIGTERM):
        subprocess.run([*cgroup_prefix, target_program, "spin"], check=True)
        group.rmdir()
        group.mkdir()
        subprocess.run([*cgroup_prefix, other_program, *["spin"] * 10], check=True)
    assert_binaries_sampled(bm, output_path, target_program, other_program)


def test_non_cgroup_directory_is_rejected(bm, sampling_privileges, output_path, tmp_path):
    assert "not a cgroup" in bm("record", "--cgroup", tmp_path, "-o", output_path, status=1).stderr


def test_cgroup_v1_directory_is_rejected(bm, sampling_privileges, output_path):
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    v1_root = next((mount[1] for mount in mounts if mount[2] == "cgroup"), None)
    if not v1_root:
        pytest.skip("no cgroup v1 is mounted")
    assert "cgroup v1" in bm("record", "--cgroup", v1_root, "-d", 0.1, "-o", output_path, status=1).stderr


def test_system_wide_mode_samples_only_its_pid_namespace(bm, target_program, other_program, namespace_prefix,
                                                         output_path):
    script = '"$0" busy wait < "$1" & shift; exec "$@"'
    read_end, write_end = os.pipe()
    with start_target(other_program, "busy", "ready", "wait"), open(read_end), open(write_end, "w"):
        prefix = [*namespace_prefix, "sh", "-c", script, target_program, f"/dev/fd/{read_end}"]
        bm("record", "-a", "-d", 1, "-o", output_path, prefix=prefix, pass_fds=[read_end])
    assert_binaries_sampled(bm, output_path, target_program, excluded=[other_program])


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_termination_signal_flushes_profile(bm, target_program, output_path, signal_number):
    with start_target(target_program, "ready", "wait", "spin", "ready", "wait") as process:
        with run_recorder(bm, "record", "-p", process.pid, "-o", output_path, stop_signal=signal_number):
            os.write(process.stdin.fileno(), b"x")
            process.stdout.readline()
        assert process.poll() is None
    assert_binaries_sampled(bm, output_path, target_program)


def test_duration_terminates_command(bm, target_program, output_path):
    bm("record", "-d", 1, "-o", output_path, "--", target_program, *["spin"] * 10000)
    assert_binaries_sampled(bm, output_path, target_program)


def test_profile_is_written_if_command_fails(bm, target_program, output_path):
    result = bm("record", "-o", output_path, "--", target_program, "spin", "no-such-step", status=2)
    assert "exited with status 2" in result.stderr
    assert_binaries_sampled(bm, output_path, target_program)


@pytest.mark.parametrize("source", ["auto", "ip"])
def test_raw_file_matches_profile_and_is_readable_by_perf(bm, require_tool, target_program, library, output_path,
                                                          tmp_path, source):
    raw_path = tmp_path / "perf.data"
    bm("record", "--source", source, "-o", output_path, "--raw", raw_path, "--", target_program, "fork", "thread",
       "load", library)
    assert bm.export_profile("profile", raw_path) == output_path.read_bytes()

    def run_perf(*args):
        return subprocess.check_output([require_tool("perf"), *args, "-i", raw_path], text=True)

    assert "run_library_loop" in run_perf("report", "--stdio")
    assert f"{read_build_id(library)} {library}" in run_perf("buildid-list")
    mmap_events = run_perf("script", "--show-mmap-events")
    assert re.search(f"PERF_RECORD_MMAP2.*{read_build_id(target_program)}.*r-xp", mmap_events)
    assert len(run_perf("script", "-F", "ip").splitlines()) == bm.get_report(output_path)["samples"]


def test_records_are_sorted_by_timestamp(bm, target_program, output_path, tmp_path):
    raw_path = tmp_path / "perf.data"
    bm("record", "-o", output_path, "--raw", raw_path, "--", target_program, "fork", "thread", "fork")
    records = list(perf_data_builder.split_records(raw_path.read_bytes()))
    timestamps = [int.from_bytes(body[16:24] if record_type == perf_data_builder.SAMPLE else body[-8:], "little")
                  for record_type, body in records if body]
    assert timestamps == sorted(timestamps)
    assert records[-1][0] == perf_data_builder.FINISHED_ROUND


def test_collect_writes_live_samples_to_ring(bm, target_program, library, tmp_path):
    with start_target(target_program, "ready", "wait", "fork", "load", library) as process:
        with run_recorder(bm, "collect", "--ring", tmp_path / "a/b", "--ring-size", 1, "-p", process.pid):
            resume_and_wait(process)
    assert_binaries_sampled(bm, tmp_path / "a/b", target_program, library)


def test_collect_exits_if_ring_is_deleted(service, target_program):
    with start_target(target_program, "busy", "ready", "wait") as process:
        collector = service.start_collector("--ring-size", 1, "-F", 4000, "-d", 60, "-p", process.pid)
        wait_until(lambda: list(service.rings.glob("*.ring")))[0].unlink()
        assert "has been deleted" in collector.wait_for_exit(status=1)


@pytest.mark.parametrize("args, expected_error", [
    (["--", "no-such-program"], "no-such-program: cannot run"),
    (["-p", UNUSED_PID], "no process has the ID"),
    (["-F", 1, "-d", 0.001, "--", "sleep", 60], "no usable samples"),
    (["-o", "missing/out", "--", "touch", "ran"], "missing/out: cannot write"),
    (["--raw", "missing/out", "--", "touch", "ran"], "missing/out: cannot write"),
    (["--raw", "-", "--", "touch", "ran"], "requires a seekable file"),
])
def test_failure_reports_cause_and_creates_no_files(bm, sampling_privileges, tmp_path, args, expected_error):
    assert expected_error in bm("record", "--raw", "perf.data", *args, cwd=tmp_path, status=1).stderr
    assert not list(tmp_path.iterdir())


def test_hardware_source_records_branches(bm, target_program, output_path):
    result = bm("record", "--source", "hardware", "-o", output_path, "--", target_program, "spin", status=None)
    if result.returncode == 1 and "no hardware branch records" in result.stderr:
        pytest.skip("this CPU lacks hardware branch records")
    bm.check_result(result)
    assert assert_binaries_sampled(bm, output_path, target_program)["branch_entries"]


def test_hardware_source_without_pmu_is_rejected(bm, require_tool, target_program, output_path):
    script = 'mount -t tmpfs none /sys/bus/event_source/devices && exec "$@"'
    result = bm("record", "--source", "hardware", "-o", output_path, "--", target_program, "spin",
                prefix=[require_tool("unshare"), "--mount", "sh", "-c", script, "sh"], status=1)
    assert "no hardware branch records" in result.stderr and not output_path.exists()


@pytest.mark.parametrize("retained_capability, expected_error", [
    ("", "lacks CAP_BPF and CAP_PERFMON"),
    (",+perfmon", "lacks CAP_BPF ("),
    (",+bpf", "lacks CAP_PERFMON ("),
])
def test_error_lists_missing_capabilities(bm, require_tool, sampling_privileges, tmp_path, retained_capability,
                                          expected_error):
    prefix = [require_tool("setpriv"), f"--bounding-set=-all{retained_capability}", "--inh-caps=-all"]
    result = bm("record", "--source", "ip", "--", "touch", "ran", prefix=prefix, cwd=tmp_path, status=1)
    assert expected_error in result.stderr and "perf_event_paranoid" in result.stderr and "libbpf" not in result.stderr
    assert not list(tmp_path.iterdir())


def test_cap_bpf_and_cap_perfmon_are_sufficient(bm, require_tool, target_program, output_path):
    if int(Path("/proc/sys/kernel/perf_event_paranoid").read_text()) > 2:
        pytest.skip("kernel.perf_event_paranoid is above 2")
    prefix = [require_tool("setpriv"), "--bounding-set=-all,+bpf,+perfmon", "--inh-caps=-all"]
    result = bm("record", "-o", output_path, "--", target_program, "spin", prefix=prefix)
    assert_default_source_used(bm, result, output_path, target_program)


@pytest.mark.parametrize("args, expected_error", [
    ([], "no target given"),
    (["-p", UNUSED_PID, "--", "true"], "give only one of -p, --cgroup, -a and a command"),
    (["-p", "x"], '-p takes an integer from 1 to 2147483647, not "x"'),
    (["-p", f"{UNUSED_PID},"], '-p takes an integer from 1 to 2147483647, not ""'),
    (["--source", "x", "true"], "--source must be auto, hardware, walk or ip"),
    (["-d", "0", "true"], "-d takes a number from 0.001"),
    (["--cgroup", "a", "--cgroup", "b"], "give only one of -p, --cgroup, -a and a command"),
])
def test_usage_error_is_reported(bm, tmp_path, args, expected_error):
    assert expected_error in bm("record", *args, cwd=tmp_path, status=2).stderr
