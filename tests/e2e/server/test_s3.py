"""Uploads to and reads from S3. Each window must be counted exactly once under injected faults."""

import itertools
import os
import random
import re
import ssl
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import s3_server
from support.http_client import HttpClient
from support.s3_server import BUCKET, SECRET, relay_response
from support.sample_recordings import generate_records
from support.service import Service, list_windows, wait_until
from support.single_step import run_command

pytestmark = pytest.mark.threaded

UNIQUE_PREFIXES = (f"test{index}" for index in itertools.count())


class S3Store:
    """A key prefix in the test bucket, accessed through `endpoint`. `overrides` are environment variables."""

    def __init__(self, bm, seaweed, endpoint, prefix):
        self.bm, self.seaweed, self.endpoint, self.prefix = bm, seaweed, endpoint, prefix
        self.url = f"s3://{BUCKET}/{prefix}"

    def make_environment(self, **overrides):
        return s3_server.make_environment(self.endpoint, **overrides)

    def start_server(self, service, *args, **overrides):
        self.seaweed.wait_for_volumes()
        return service.start_server("--push", self.url, *args, env=self.make_environment(**overrides))

    def push_recording(self, service, recording, *args, collector_args=(), status=0, **overrides):
        """Replays `recording` into `serve --push --drain ARGS`, and returns the server's stderr."""
        collector = service.start_collector("--replay", recording, *collector_args)
        wait_until(lambda: any(service.rings.glob("*.ring")))
        stderr = self.start_server(service, "--drain", *args, **overrides).wait_for_exit(status)
        collector.wait_for_exit()
        return stderr

    def get_report(self, *args, **overrides):
        return self.bm.get_report(self.url, *args, env=self.make_environment(**overrides))

    def get_report_error(self, *args, **overrides):
        """Asserts that `report` exits with status 1 without printing the secret key, and returns its stderr."""
        stderr = self.bm("report", self.url, *args, status=1, env=self.make_environment(**overrides)).stderr
        assert SECRET not in stderr
        return stderr

    def get_object_key(self, window):
        return f"{self.prefix}/{window.path.parent.name}/{window.path.name}"


@pytest.fixture
def s3_store(bm, seaweed, proxy):
    return S3Store(bm, seaweed, proxy.endpoint, next(UNIQUE_PREFIXES))


@pytest.fixture
def recording(write_perf_data, app, lib):
    return write_perf_data(generate_records([app, lib], 300))


def list_backlog(service):
    return sorted((service.store / "backlog").glob("*"))


def add_to_backlog(service, window):
    (service.store / "backlog").mkdir(exist_ok=True)
    os.link(window.path, service.store / "backlog" / f"{window.path.parent.name}~{window.path.name}")


def replicate_window(service, binary, count):
    """Replaces the store's windows with `count` copies of `binary`'s window, 60 s apart, and returns the copies.

    The copies have another store's ID, so the server neither compacts nor deletes them.
    """
    windows = list_windows(service.store)
    (template,) = (window for window in windows if window.path.parent.name == binary.build_id.hex())
    data, copies = template.path.read_bytes(), []
    for window in windows:
        window.path.unlink()
    for commit in range(1, count + 1):
        template.path.write_bytes(data)
        start = template.start // 60 * 60 - 60 * (count + 2 - commit)
        copies.append(template.rename_file(start=start, end=start + 60, first=commit, last=commit, origin="0" * 24))
    return copies


def make_fault_sequence(*faults):
    """Returns a fault that applies `faults` in order to the requests for each URL, then relays further requests."""
    remaining_faults = {}

    def inject_next_fault(handler):
        next(remaining_faults.setdefault((handler.command, handler.path), iter(faults)), relay_response)(handler)
    return inject_next_fault


def make_path_fault(substring, fault):
    """Returns a fault that applies `fault` to requests whose path contains `substring`, and relays the others."""
    return lambda handler: (fault if substring in handler.path else relay_response)(handler)


def test_listing_is_paginated_and_skips_windows_before_since(bm, s3_store, proxy, seaweed, service, recording, app):
    service.ingest_recording(recording)
    windows = replicate_window(service, app, 2050)
    samples_per_window, data = bm.get_report(windows[0].path)["samples"], windows[0].path.read_bytes()

    def upload_window(window):
        # Commits 1 to 1020 are never downloaded, so their objects can be empty.
        return seaweed.put_object(s3_store.get_object_key(window), data if window.first > 1020 else b"")

    def count_windows_since(window, *args):
        proxy.requests.clear()
        return s3_store.get_report("--since", f"@{window.end}", *args)["samples"] // samples_per_window

    def get_list_requests():
        return [request for request in proxy.requests if "list-type" in request and "archive" not in request]

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(upload_window, windows))
    assert count_windows_since(windows[-4], "-b", app.path) == 3
    (list_request,) = get_list_requests()
    assert f"prefix={s3_store.prefix}%2F{app.build_id.hex()}%2F&start-after=" in list_request
    assert count_windows_since(windows[-4]) == 3
    assert len(get_list_requests()) == 2
    assert count_windows_since(windows[-4], "--build-id", app.build_id.hex()[:16]) == 3
    s3_store.endpoint = seaweed.endpoint
    assert count_windows_since(windows[1019], "--build-id", app.build_id.hex()) == 1030


def test_window_supersedes_windows_in_its_commit_range(bm, s3_store, seaweed, service, recording, app):
    """Overlapping commit ranges occur when a server finalizes a period again after a crash."""
    service.ingest_recording(recording)
    windows = replicate_window(service, app, 3)
    windows[1] = windows[1].rename_file(first=1, start=windows[0].start)
    for window in windows:
        assert seaweed.put_object(s3_store.get_object_key(window), window.path.read_bytes())
    assert s3_store.get_report() == bm.get_report(windows[1].path, windows[2].path)


def test_missing_bucket_is_reported(bm, s3_store):
    assert "NoSuchBucket" in bm("report", "s3://absent/x", status=1, env=s3_store.make_environment()).stderr


def test_invalid_settings_are_rejected_before_any_request(s3_store, proxy, service):
    assert "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY" in s3_store.get_report_error(AWS_SECRET_ACCESS_KEY=None)
    server = service.start_server("--push", s3_store.url, env=s3_store.make_environment(AWS_ACCESS_KEY_ID=None))
    assert "AWS_ACCESS_KEY_ID" in server.wait_for_exit(1)
    assert not service.store.exists()
    assert "control character" in s3_store.get_report_error(AWS_SESSION_TOKEN="a\r\nb: c")
    stderr = s3_store.get_report_error("--s3-endpoint", proxy.endpoint.replace("//", "//me:hidden@"))
    assert "with no user, password or query" in stderr and "hidden" not in stderr
    assert "must be http" in s3_store.get_report_error("--s3-endpoint", proxy.endpoint.replace("http", "ftp"))
    assert not proxy.requests


def test_region_and_session_token_are_signed(s3_store, proxy):
    request_headers = []

    def echo_token_in_error(handler):
        request_headers.append(handler.headers)
        handler.write_response(400, b"<Error><Code>InvalidToken</Code><Message>Not t0ken/+=</Message></Error>")

    proxy.fault = echo_token_in_error
    stderr = s3_store.get_report_error("--s3-region", "eu-west-3", AWS_REGION="other", AWS_SESSION_TOKEN="t0ken/+=")
    assert "InvalidToken" in stderr and "t0ken" not in stderr
    (headers,) = request_headers
    assert headers["x-amz-security-token"] == "t0ken/+="
    assert ("/eu-west-3/s3/aws4_request, SignedHeaders=host;x-amz-content-sha256;x-amz-date;x-amz-security-token,"
            in headers["Authorization"])


def test_redirects_are_not_followed(s3_store, proxy):
    proxy.fault = lambda handler: handler.write_response(307, headers=[("Location", f"{proxy.endpoint}/target")])
    assert "redirects are not followed" in s3_store.get_report_error()
    assert len(proxy.requests) == 1


@pytest.mark.parametrize("body, expected_error", [
    (b"", "not valid S3 XML"),
    (b"<ListBucketResult><Contents>", "not valid S3 XML"),
    (b"<!DOCTYPE a [<!ENTITY b 'c'>]><ListBucketResult/>", "not valid S3 XML"),
    (b"<a>" * 999 + b"</a>" * 999, "not valid S3 XML"),
    (b"<html/>", "not a ListBucketResult"),
    (b"<ListBucketResult><IsTruncated>true</IsTruncated></ListBucketResult>", "no new continuation token"),
    (b"<ListBucketResult><IsTruncated>true</IsTruncated><NextContinuationToken>x</NextContinuationToken>"
     b"</ListBucketResult>", "no new continuation token"),
], ids=["empty", "truncated", "entities", "deep_nesting", "html", "missing_token", "repeated_token"])
def test_malformed_listing_is_rejected(s3_store, proxy, body, expected_error):
    proxy.fault = lambda handler: handler.write_response(200, body)
    assert expected_error in s3_store.get_report_error()


def test_continuation_token_may_exceed_maximum_key_length(s3_store, proxy):
    first_page = ("<ListBucketResult><IsTruncated>true</IsTruncated>"
                  f"<NextContinuationToken>{'a+/=' * 400}</NextContinuationToken></ListBucketResult>").encode()
    last_page = b"<ListBucketResult/>"
    proxy.fault = lambda handler: handler.write_response(200, last_page if "token=" in handler.path else first_page)
    assert "no window exists" in s3_store.get_report_error()
    assert f"?continuation-token={'a%2B%2F%3D' * 400}&" in proxy.requests[1]


# Tests that upload are defined last, so that the others run while SeaweedFS allocates its volumes.
@pytest.mark.parametrize("prefix", ["plain", "a b/c+d/größe/日本", "100%41&x=y?z#~*'(<>)"])
def test_round_trip_equals_direct_conversion(bm, seaweed, service, recording, app, prefix):
    s3_store = S3Store(bm, seaweed, seaweed.endpoint, prefix)
    environment = s3_store.make_environment()
    assert s3_store.push_recording(service, recording, AWS_ACCESS_KEY_ID=s3_server.WRITER) == ""
    assert not list_backlog(service)
    assert len(list_windows(service.store)) >= 2
    for window in list_windows(service.store):
        assert seaweed.get_object(s3_store.get_object_key(window)) == window.path.read_bytes()
    assert s3_store.get_report(AWS_ACCESS_KEY_ID=s3_server.READER) == bm.get_report(recording)
    expected = bm.export_profile("bolt-preagg", "-b", app.path, recording)
    assert bm.export_profile("bolt-preagg", "-b", app.path, s3_store.url + "/", env=environment) == expected
    bm("diff", recording, s3_store.url, "-b", app.path, "--since", "1d", "--min-overlap", 100, env=environment)


def test_two_hosts_share_key_prefix(bm, s3_store, seaweed, write_perf_data, app, lib, tmp_path):
    environment = s3_store.make_environment()
    recordings = {host: write_perf_data(generate_records([app, lib], sample_count), name=host)
                  for host, sample_count in (("one", 100), ("two", 200))}
    for host, recording in recordings.items():
        with Service(bm, tmp_path / f"host-{host}") as service:
            s3_store.push_recording(service, recording, collector_args=("--host", host))
    for key in (f"{s3_store.prefix}/notes.txt", f"{s3_store.prefix}/{app.build_id.hex()}/x.bmprof"):
        assert seaweed.put_object(key, b"not a window")
    assert s3_store.get_report() == bm.get_report(*recordings.values())
    assert s3_store.get_report("--host", "two") == bm.get_report(recordings["two"])
    assert bm.get_report(s3_store.url, recordings["one"], env=environment)["samples"] == 400
    assert "no window matches" in s3_store.get_report_error("--host", "three")
    assert "need a recording" in s3_store.get_report_error("--pid", 1)
    expected = bm.export_profile("profile", s3_store.url, "-j1", env=environment)
    assert bm.export_profile("profile", s3_store.url, "-j5", env=environment) == expected


def test_invalid_credentials_preserve_backlog(bm, s3_store, service, recording):
    stderr = s3_store.push_recording(service, recording, status=1, AWS_SECRET_ACCESS_KEY="wrong-secret")
    assert "HTTP 403, SignatureDoesNotMatch" in stderr and "the backlog is kept" in stderr
    assert "wrong-secret" not in stderr
    assert len(list_backlog(service)) == len(list_windows(service.store))
    assert "no window exists" in s3_store.get_report_error()
    assert "InvalidAccessKeyId" in s3_store.get_report_error(AWS_ACCESS_KEY_ID="nobody")
    assert "AccessDenied" in s3_store.get_report_error(AWS_ACCESS_KEY_ID=s3_server.WRITER)
    server = s3_store.start_server(service)
    wait_until(lambda: not list_backlog(service))
    assert "backlog" not in server.stop()
    assert s3_store.get_report() == bm.get_report(recording)


def test_https_requires_trusted_certificate(bm, seaweed, service, recording, require_tool, tmp_path):
    certificate_path, key_path = tmp_path / "certificate.pem", tmp_path / "key.pem"
    run_command(require_tool("openssl"), "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=test",
                "-addext", f"subjectAltName=IP:{s3_server.LOOPBACK}", "-out", certificate_path, "-keyout", key_path)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate_path, key_path)
    proxy = s3_server.Proxy(seaweed.port)
    proxy.socket = context.wrap_socket(proxy.socket, server_side=True)
    with proxy:
        s3_store = S3Store(bm, seaweed, proxy.endpoint.replace("http", "https"), next(UNIQUE_PREFIXES))
        assert "certificate" in s3_store.get_report_error()
        assert not proxy.requests
        s3_store.push_recording(service, recording, AWS_CA_BUNDLE=certificate_path)
        assert s3_store.get_report(AWS_CA_BUNDLE=certificate_path) == bm.get_report(recording)


def test_upload_corrupted_in_transit_is_rejected(s3_store, proxy, seaweed, service, recording):
    statuses = []

    def flip_body_bit(handler):
        status, body = handler.forward_request(handler.body[:-1] + bytes([handler.body[-1] ^ 1]))
        statuses.append(status)
        handler.write_response(status, body)

    proxy.fault = flip_body_bit
    s3_store.push_recording(service, recording, "--push-wait", "1s", status=1)
    assert statuses and 200 not in statuses
    s3_store.endpoint = seaweed.endpoint
    assert "no window exists" in s3_store.get_report_error()


def test_outage_neither_loses_windows_nor_blocks_ingestion(bm, s3_store, proxy, service, recording):
    proxy.fault = s3_server.respond_slow_down
    server = s3_store.start_server(service, "--window", "1s", "--push-wait", "1s")
    service.start_collector("--replay", recording).wait_for_exit()
    wait_until(lambda: "HTTP 503, SlowDown: Please wait." in server.stderr)
    metrics = HttpClient(server).get_metrics()
    assert metrics["push_failures_total"] and metrics["push_backlog_windows"] and metrics["push_backlog_bytes"]
    proxy.fault = s3_server.stall_request
    service.start_collector("--replay", recording).wait_for_exit()
    wait_until(lambda: not any(service.rings.glob("*.ring")))
    assert "the backlog is kept" in server.stop()
    expected = bm.get_report(*bm.copy_input(recording, 2))
    assert bm.get_report(service.store) == expected

    proxy.fault = make_fault_sequence(s3_server.drop_response)
    s3_store.start_server(service, "--drain").wait_for_exit()
    assert not list_backlog(service)
    assert s3_store.get_report() == expected


def test_permanently_rejected_window_does_not_block_other_uploads(s3_store, proxy, service, recording, app):
    service.ingest_recording(recording)
    windows = replicate_window(service, app, 4)
    for window in windows:
        add_to_backlog(service, window)
    proxy.fault = make_path_fault(windows[0].path.name, lambda handler: handler.write_response(400))
    server = s3_store.start_server(service)
    wait_until(lambda: len(list_backlog(service)) == 1)
    assert "(windows: 1)" in server.stop()


def test_full_backlog_evicts_oldest_windows(s3_store, seaweed, service, recording, app):
    service.ingest_recording(recording)
    windows = replicate_window(service, app, 5)
    for window in windows:
        os.truncate(window.path, 400_000)
        add_to_backlog(service, window)
    server = s3_store.start_server(service, "--max-size", 1)
    client = HttpClient(server)
    wait_until(lambda: client.get_metrics()["push_uploaded_windows_total"] == 2)
    assert {name: value for name, value in client.get_metrics().items() if name.startswith("push_") and value} == {
        "push_uploaded_windows_total": 2, "push_uploaded_bytes_total": 800_000, "push_dropped_windows_total": 3}
    assert re.findall(r"/(\S+) will not be uploaded", server.stop()) == [window.path.name for window in windows[:3]]
    assert [window for window in windows if seaweed.get_object(s3_store.get_object_key(window))] == windows[3:]


def test_sigkill_during_uploads_loses_no_windows(bm, s3_store, proxy, service, recording, app):
    service.ingest_recording(recording)
    windows = replicate_window(service, app, 60)
    for window in windows:
        add_to_backlog(service, window)
    rng = random.Random(1)
    for _ in range(10):
        request_count, server = len(proxy.requests), s3_store.start_server(service)
        wait_until(lambda: len(proxy.requests) > request_count or not list_backlog(service))
        time.sleep(rng.random() / 200)
        server.kill()
    server = s3_store.start_server(service)
    wait_until(lambda: not list_backlog(service))
    server.stop()
    assert s3_store.get_report() == bm.get_report(*(window.path for window in windows))


def test_reader_retries_transient_errors(bm, s3_store, proxy, service, recording):
    s3_store.push_recording(service, recording)
    proxy.fault = make_fault_sequence(s3_server.respond_slow_down, s3_server.truncate_response)
    assert s3_store.get_report() == bm.get_report(recording)
    stall_first_request = make_fault_sequence(s3_server.stall_request)
    proxy.fault = lambda handler: (stall_first_request if handler.is_listing else relay_response)(handler)
    assert s3_store.get_report("--s3-timeout", "1s") == bm.get_report(recording)


def test_reader_backs_off_when_throttled(bm, s3_store, proxy, service, recording, app):
    """Seven SlowDown responses exceed the limit of six attempts that applies to other errors."""
    s3_store.push_recording(service, recording)
    inject_slow_down, request_times = make_fault_sequence(*[s3_server.respond_slow_down] * 7), []

    def throttle_request(handler):
        request_times.append(time.monotonic())
        inject_slow_down(handler)

    proxy.fault = make_path_fault(app.build_id.hex(), throttle_request)
    assert s3_store.get_report() == bm.get_report(recording)
    assert len(request_times) == 8 and request_times[-1] - request_times[-2] >= 0.8


@pytest.mark.parametrize("response, expected_error", [
    ((404, b"<Error><Code>NoSuchKey</Code></Error>"), "cannot download: HTTP 404, NoSuchKey"),
    ((200, bytes(1 << 20)), "the response is larger than"),
], ids=["missing", "oversized"])
def test_failed_download_aborts_conversion(bm, s3_store, proxy, service, recording, app, output_path, response,
                                           expected_error):
    s3_store.push_recording(service, recording)
    proxy.fault = make_path_fault(app.build_id.hex(), lambda handler: handler.write_response(*response))
    stderr = bm("convert", s3_store.url, recording, "-o", output_path, status=1, env=s3_store.make_environment()).stderr
    assert expected_error in stderr and f"{s3_store.url}/{app.build_id.hex()}/" in stderr
    assert not output_path.exists()


def test_window_in_local_store_and_bucket_is_counted_once(bm, s3_store, service, write_perf_data, app):
    s3_store.push_recording(service, write_perf_data(generate_records([app], 300)))
    assert s3_store.get_report(s3_store.url, service.store) == s3_store.get_report() == bm.get_report(service.store)
