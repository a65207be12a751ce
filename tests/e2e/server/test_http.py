"""The responses of the HTTP endpoints /profiles, /binaries, /healthz and /metrics."""

import fcntl
import io
import json
import os
import random
import re
import shutil
import subprocess
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timezone
from pathlib import Path

import pytest

from support import single_step
from support.elf_builder import write_binary
from support.export_readers import FORMATS
from support.http_client import HttpClient, receive_response
from support.live_targets import start_target
from support.paths import PROGRAMS
from support.sample_recordings import BIAS, EVENT, PID, encode_branch_sample, generate_records
from support.service import COMMAND_TIMEOUT, Service, list_windows, wait_until

pytestmark = pytest.mark.threaded

DAY = 86400
BRANCH_SAMPLE = encode_branch_sample(0x5000, 0x5100)
# Installing Debian's package would start a Prometheus server, so it is only unpacked.
UNPACKED_PROMTOOL = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"),
                         "branchmill/prometheus/usr/bin/promtool")


def format_iso_time(timestamp):
    return datetime.fromtimestamp(timestamp, timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")


def find_binary_key(client, path):
    (key,) = (entry["key"] for entry in client.get_binaries() if entry["path"] == str(path))
    return key


@pytest.fixture
def commit_samples(service, write_perf_data):
    """commit_samples(binary, sample_count, *flags) commits copies of BRANCH_SAMPLE. `flags` are passed to `collect`."""
    def ingest_samples(binary, sample_count=1, *flags):
        records = [binary.encode_mappings(EVENT, PID, 1, BIAS), *[BRANCH_SAMPLE] * sample_count]
        service.ingest_recording(write_perf_data(records), *flags)
    return ingest_samples


class TestProfileEndpoint:
    @pytest.fixture(scope="class")
    def client(self, bm, stepped_execution, tmp_path_factory):
        with Service(bm, tmp_path_factory.mktemp("service")) as service:
            for _ in range(2):
                service.ingest_recording(stepped_execution.stacks)
            client = HttpClient(service.start_server("--listen", 0))
            client.key = find_binary_key(client, stepped_execution.program)
            yield client
            client.server.stop()

    @pytest.mark.parametrize("format_name, query, flags", [
        *((format_name, "", []) for format_name in FORMATS), ("gcov", "&gcc=15.1", ["--gcc", "15.1"]),
        ("propeller", "&plain=1", ["--plain"]), ("propeller", "&plain", ["--plain"]),
        ("propeller", "&plain=false", [])])
    def test_response_equals_convert_output(self, bm, client, stepped_execution, format_name, query, flags):
        response = client.get(f"/profiles/{client.key}?format={format_name}{query}")
        recordings = bm.copy_input(stepped_execution.stacks, 2)
        expected = bm.export_profile(format_name, "-b", stepped_execution.program, *recordings, *flags)
        assert response.body and response.body == expected
        assert response.headers.get_content_disposition() == ("inline" if format_name == "heatmap" else "attachment")

    def test_default_format_is_native_profile(self, bm, client, stepped_execution):
        response = client.get(f"/profiles/{client.key.upper()}")
        assert response.headers.get_filename() == f"stepped-{client.key[:12]}.bmprof"
        recordings = bm.copy_input(stepped_execution.stacks, 2)
        expected = bm.export_profile("bolt-preagg", "-b", stepped_execution.program, *recordings)
        assert bm.export_profile("bolt-preagg", "-b", stepped_execution.program, "-", input=response.body) == expected

    def test_warnings_are_sent_in_response_header(self, client):
        response = client.get(f"/profiles/{client.key}?format=llvm")
        assert "too few to optimize" in response.headers["Branchmill-Warning"]
        assert "too few" not in client.server.stderr

    def test_head_request_returns_headers_and_keeps_connection_alive(self, client):
        with client.send_request(f"/profiles/{client.key}", "HEAD") as connection:
            assert int(receive_response(connection, "HEAD").headers["Content-Length"]) == \
                len(client.get(f"/profiles/{client.key}").body)
            connection.sendall(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n")
            assert receive_response(connection).body == b"ok\n"

    @pytest.mark.parametrize("path, status, expected_error", [
        ("/profiles/KEY?fromat=llvm", 400, 'unknown parameter "fromat"; this path takes since, until'),
        ("/profiles/KEY?format=llvm&format=gcov", 400, '"format" is repeated'),
        ("/profiles/KEY?since=&since=1d", 400, '"since" is repeated'),
        ("/profiles/KEY?format=pdf", 400, "bolt-preagg"),
        ("/profiles/KEY?format=llvm%00x", 400, '"format" contains a NUL byte'),
        ("/profiles/KEY?format=%1b%0a", 400, r'"\x1b\x0a"'),
        ("/profiles/KEY?since=yesterday", 400, "since takes a duration"),
        ("/profiles/KEY?since=1d&until=2d", 400, "since must be before until"),
        ("/profiles/KEY?until=1960-01-01", 400, "since must be before until"),
        ("/profiles/KEY?host=../x", 400, "host takes 1 to 63"),
        ("/profiles/KEY?gcc=12", 400, "gcc is incompatible with format=profile"),
        ("/profiles/KEY?format=gcov&gcc=4", 400, "gcc takes a GCC version"),
        ("/profiles/KEY?format=gcov&plain=1", 400, "plain is incompatible with format=gcov"),
        ("/profiles/KEY?format=propeller&plain=maybe", 400, "plain takes"),
        ("/profiles/KEY?file=cc.txt", 400, "file is incompatible with"),
        ("/profiles/KEY?format=propeller-layout&file=../HEAD", 400, "file takes cc.txt or ld.txt"),
        ("/profiles/KEY?format=propeller-layout", 422, "no block map"),
        ("/profiles/KEY?service=other", 404, "matches the time and label filters"),
        ("/profiles/00ff", 404, "no window of 00ff is in the store"),
        *((f"/profiles/{key}", 400, "is not a build ID") for key in ("", "rest", "abc", "x", "..%2fHEAD", "KEY/..")),
        ("/binaries?format=llvm", 400, 'unknown parameter "format"'),
        ("/metrics?x", 400, "this path takes none"),
        ("/HEAD", 404, "/binaries"),
    ])
    def test_invalid_request_returns_error_message(self, client, path, status, expected_error):
        response = client.get(path.replace("KEY", client.key), status)
        assert expected_error in response.text and "Content-Disposition" not in response.headers

    def test_random_queries_return_valid_status_and_leak_no_descriptors(self, client):
        rng, descriptor_count = random.Random(1), client.count_descriptors()
        names = ["since", "until", "host", "service", "format", "file", "gcc", "plain", "", "%ff"]
        values = ["", "1", "7d", "@0", "@" + "9" * 30, "gcov", "propeller", "%00", "%", "%1e", "+", "a" * 300]
        statuses = {client.get(rng.choice(["/", "/binaries", f"/profiles/{client.key}"]) + "?" + "&".join(
            f"{rng.choice(names)}={rng.choice(values)}" for _ in range(rng.randrange(4))), None).status
            for _ in range(300)}
        assert {200, 400} <= statuses <= {200, 400, 404}
        wait_until(lambda: client.count_descriptors() <= descriptor_count)


def test_layout_files_are_served_as_tar_and_individually(bm, service, start_http_server, require_tool, stepper,
                                                         stepped_execution, tmp_path):
    program = tmp_path / "mapped"
    single_step.run_command(require_tool("clang-19"), "-O2", "-D_GNU_SOURCE", "-fbasic-block-address-map",
                            "-ffunction-sections", "-Wl,--build-id", PROGRAMS / "stepped.c", "-o", program,
                            stepped_execution.library)
    recording = single_step.trace_program(stepper, program).stacks
    service.ingest_recording(recording)
    bm("convert", recording, "-b", program, "-f", "propeller-layout", "-o", tmp_path / "out")
    client = start_http_server()
    key = find_binary_key(client, program)
    path = f"/profiles/{key}?format=propeller-layout"
    with tarfile.open(fileobj=io.BytesIO(client.get(path).body)) as archive:
        assert len(archive.getnames()) == 2
        for suffix in ("cc.txt", "ld.txt"):
            response = client.get(f"{path}&file={suffix}")
            assert response.body and response.body == (tmp_path / f"out.{suffix}").read_bytes()
            assert archive.extractfile(response.headers.get_filename()).read() == response.body


def test_query_filters_windows_by_time_and_label(bm, service, commit_samples, start_http_server, app, lib):
    commit_samples(app, 1, "--host", "a", "--service", "shop")
    commit_samples(app, 2, "--host", "b", "--service", "shop")
    commit_samples(app, 4, "--host", "b", "--service", "mail")
    now = int(time.time())
    app_windows = [window for window in list_windows(service.store) if window.path.parent.name == app.build_id.hex()]
    app_windows = [window.rename_file(start=now - age * DAY, end=now - age * DAY + 60)
                   for window, age in zip(app_windows, (9, 5, 3))]
    commit_samples(lib, 1, "--host", "c")
    client = start_http_server()
    assert client.get_binaries("?until=1d") == [{
        "key": app.build_id.hex(), "build_id": app.build_id.hex(), "path": str(app.path),
        "labels": [{"host": "a", "service": "shop"}, {"host": "b", "service": "mail"},
                   {"host": "b", "service": "shop"}],
        "first": format_iso_time(app_windows[0].start), "last": format_iso_time(app_windows[2].end), "windows": 3,
        "bytes": sum(window.path.stat().st_size for window in app_windows)}]
    assert [entry["path"] for entry in client.get_binaries()] == [str(app.path), str(lib.path)]
    assert [entry["path"] for entry in client.get_binaries("?host=c")] == [str(lib.path)]
    assert client.get_binaries("?host=d") == []
    time_with_offset = format_iso_time(now - 4 * DAY)[:-1] + "+02:00"
    sample_counts = {"": 7, "since=&host=": 7, "since=7d": 6, "until=7d": 1, "host=b": 6, "service=shop": 3,
                     "host=b&service=shop": 2, f"since={time_with_offset}": 4, f"until=@{app_windows[2].start}": 3}
    for query, expected in sample_counts.items():
        response = client.get(f"/profiles/{app.build_id.hex()}?{query}")
        assert bm.get_report("-", input=response.body)["samples"] == expected, query


def test_lookup_accepts_padded_long_and_missing_build_ids(commit_samples, start_http_server, tmp_path):
    for name, build_id in {"short": bytes(range(1, 9)), "full": bytes(range(1, 21)), "none": b""}.items():
        commit_samples(write_binary(tmp_path / name, build_id=build_id))
    client = start_http_server()
    (entry_without_id,) = (entry for entry in client.get_binaries() if not entry["build_id"])
    for key, name in {bytes(range(1, 9)).hex() + "00" * 12: "short", bytes(range(1, 33)).hex(): "full",
                      entry_without_id["key"]: "none"}.items():
        assert client.get(f"/profiles/{key}?format=bolt-preagg").headers.get_filename().startswith(name)


def test_missing_binary_returns_422_unless_found_under_root(service, commit_samples, start_http_server, app, tmp_path):
    commit_samples(app)
    sysroot_path = tmp_path / "root" / app.path.relative_to("/")
    sysroot_path.parent.mkdir(parents=True)
    client, path = start_http_server("--root", tmp_path / "root"), f"/profiles/{app.build_id.hex()}"
    app.path.rename(tmp_path / "backup")
    assert f"Fetch the native profile, {path}, and convert" in client.get(f"{path}?format=propeller", 422).text
    client.get(path)
    write_binary(app.path, build_id=b"another build...")
    assert "the file is not the profiled build" in client.get(f"{path}?format=propeller", 422).text
    shutil.copy(tmp_path / "backup", sysroot_path)
    client.get(f"{path}?format=propeller")


def test_special_characters_in_binary_path_are_escaped(commit_samples, start_http_server, tmp_path):
    binary = write_binary(tmp_path / os.fsdecode(b'-"a;\r\nX: <b>\xff\\' + b"n" * 100))
    commit_samples(binary)
    client = start_http_server()
    assert client.get_binaries()[0]["path"] == f'{tmp_path}/-"a;\\x0d\\x0aX: <b>\\xff\\' + "n" * 100
    response = client.get(f"/profiles/{binary.build_id.hex()}?format=bolt-preagg")
    assert re.fullmatch(r'attachment; filename="\w+-\w{12}\.preagg"', response.headers["Content-Disposition"])
    assert "X" not in response.headers and "<b>\\xff" in response.headers["Branchmill-Warning"]


def test_corrupt_window_is_skipped_with_warning(bm, service, commit_samples, start_http_server, app):
    commit_samples(app, 1, "--host", "a")
    commit_samples(app, 2, "--host", "b")
    client = start_http_server()
    corrupt_path = next(window.path for window in list_windows(service.store)
                        if window.path.parent.name == app.build_id.hex())
    corrupt_path.write_bytes(corrupt_path.read_bytes()[:30])
    response = client.get(f"/profiles/{app.build_id.hex()}")
    assert bm.get_report("-", input=response.body)["samples"] == 2
    warnings = response.headers.get_all("Branchmill-Warning")
    assert "1 of 2 windows skipped" in warnings and corrupt_path.name in f"{warnings}{client.server.stderr}"
    assert client.get_binaries()[0]["path"] == str(app.path)
    assert corrupt_path.name in client.get(f"/profiles/{app.build_id.hex()}?host=a", 500).text


def test_health_reflects_last_main_loop_iteration(service, start_http_server):
    client = start_http_server()
    assert client.get("/healthz").text == "ok\n"
    (service.rings / "0.ring").write_text("invalid")
    wait_until(lambda: client.get("/healthz", None).status != 200)
    assert "0.ring: corrupt ring file" in client.get("/healthz", 503).text
    assert client.get_metrics()["healthy"] == 0 and client.get_metrics()["failures_total"] > 0
    assert "0.ring: corrupt ring file" in client.get("/").text
    (service.rings / "0.ring").unlink()
    wait_until(lambda: client.get("/healthz", None).status == 200)


def assert_metrics_valid(require_tool, client):
    promtool = shutil.which("promtool") or require_tool(str(UNPACKED_PROMTOOL))
    result = subprocess.run([promtool, "check", "metrics"], input=client.get("/metrics").body, capture_output=True,
                            check=False, timeout=COMMAND_TIMEOUT)
    assert (result.returncode, result.stdout + result.stderr) == (0, b"")


def test_metrics_match_report(bm, service, start_http_server, write_perf_data, app, require_tool):
    recording = write_perf_data([app.encode_mappings(EVENT, PID, 1, BIAS), *[BRANCH_SAMPLE] * 3,
                                 encode_branch_sample(0x5000, 0x5100, pid=PID + 1), EVENT.encode_lost(PID, 60, 5)])
    report, client = bm.get_report(recording), start_http_server()
    service.start_collector("--replay", recording).wait_for_exit()
    metrics = wait_until(lambda: (snapshot := client.get_metrics())["commits_total"] and snapshot)
    assert (metrics["samples_total"], metrics["branch_entries_total"]) == (4, report["branch_entries"])
    assert metrics['dropped_samples_total{reason="unknown_process"}'] == report["dropped"]["unknown_process"] == 1
    assert metrics['lost_samples_total{reason="kernel_buffer"}'] == 5
    assert metrics["healthy"] == 1 and metrics["last_commit_timestamp_seconds"] > time.time() - 600
    assert_metrics_valid(require_tool, client)


def test_live_ring_metrics_are_consistent(service, target_program, require_tool):
    process = service.enter_context(start_target(target_program, "busy", "ready", "wait"))
    service.start_collector("--host", "web-1", "--service", "shop", "-p", process.pid)
    (ring,) = wait_until(lambda: list(service.rings.glob("*.ring")))
    ring.rename(ring.with_name('odd"\\\n.ring'))
    client = HttpClient(service.start_server("--listen", 0))
    labels = r'{ring="odd\"\\\\x0a.ring",host="web-1",service="shop"}'
    metrics = wait_until(lambda: (snapshot := client.get_metrics()).get(f"ring_overhead_ratio{labels}") and snapshot)
    ring_metrics = {name.removesuffix(labels): value for name, value in metrics.items() if name.endswith(labels)}
    assert ring_metrics["ring_collector_running"] == 1
    assert ring_metrics["ring_fill_ratio"] == pytest.approx(
        ring_metrics["ring_used_bytes"] / ring_metrics["ring_capacity_bytes"])
    assert ring_metrics["ring_overhead_ratio"] == pytest.approx(
        ring_metrics["ring_cost_seconds_total"] / ring_metrics["ring_sampled_seconds_total"])
    assert_metrics_valid(require_tool, client)


def test_exports_are_bounded_and_health_stays_responsive(service, commit_samples, start_http_server, app):
    commit_samples(app)
    client, path = start_http_server(), f"/profiles/{app.build_id.hex()}"
    expected = client.get(path).body
    # The exclusive lock blocks readers, as it does while the server deletes windows.
    store_fd = os.open(service.store, os.O_RDONLY)
    fcntl.flock(store_fd, fcntl.LOCK_EX)
    with ThreadPoolExecutor(20) as pool:
        try:
            futures = [pool.submit(client.get, path, None) for _ in range(20)]
            wait_until(lambda: sum(future.done() for future in futures) == 4)
            client.get("/healthz")
            client.get("/metrics")
        finally:
            os.close(store_fd)
    responses = [future.result() for future in futures]
    assert [response.body for response in responses if response.status == 200] == [expected] * 16
    assert [response.headers["Retry-After"] for response in responses if response.status == 503] == ["2"] * 4


def test_commits_are_atomic_for_concurrent_requests(bm, service, start_http_server, write_perf_data, app, lib):
    recording, replay_count = write_perf_data(generate_records([app, lib], 300)), 6
    service.ingest_recording(recording)
    client, path = start_http_server("--window", "1s"), f"/profiles/{app.build_id.hex()}?format=bolt-preagg"
    exports = [bm.export_profile("bolt-preagg", "-b", app.path, *bm.copy_input(recording, count))
               for count in range(1, replay_count + 2)]

    def poll_endpoints():
        commit_indices = [0]
        while commit_indices[-1] < replay_count and not writer.done():
            commit_indices.append(exports.index(client.get(path).body))
            assert len(json.loads(client.get("/binaries").body)["binaries"]) == 2
            for endpoint in ("/", "/metrics", "/healthz"):
                client.get(endpoint)
        return commit_indices

    def replay_recordings():
        for _ in range(replay_count):
            service.start_collector("--replay", recording).wait_for_exit()
            wait_until(lambda: not list(service.rings.iterdir()))

    with ThreadPoolExecutor() as pool:
        writer = pool.submit(replay_recordings)
        readers = [pool.submit(poll_endpoints) for _ in range(3)]
    writer.result()
    assert all(reader.result() == sorted(reader.result()) for reader in readers)
    assert client.get(path).body == exports[-1]
