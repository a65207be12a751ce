"""`branchmill archive`, the lookup of archived files, and the HTTP path by service and file name."""

import itertools
import os
import re
import shutil
import stat
import struct
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

from support import perf_data_builder as pd
from support import s3_server, single_step
from support.elf_builder import write_binary
from support.http_client import HttpClient
from support.s3_server import BUCKET, relay_response
from support.sample_recordings import BUILD_ID, EDGE, EVENT, PID, SYMBOLS, encode_branch_sample, encode_text_mapping
from support.service import Service, list_windows, wait_until
from support.single_step import run_command

CODE_ID_MAGIC = 0x0165646F636D6200
DEPLOYED_PATH = "/absent/app"
PART_SIZE = 16 << 20
UNIQUE_PREFIXES = (f"archive{index}" for index in itertools.count())
EXTRACT_DEBUG = "objcopy --only-keep-debug app app.debug; strip app"
ADD_DEBUG_LINK = "objcopy --add-gnu-debuglink=app.debug app"
REMOVE_BUILD_ID = "objcopy -R .note.gnu.build-id app"


class StoredFile(NamedTuple):
    """A line of the output of `archive`."""

    kind: str
    id: str
    size: str
    path: str


class Release(NamedTuple):
    """A build of stepped.c, its ID, and a recording in which it has that ID and DEPLOYED_PATH."""

    execution: single_step.Execution
    program: Path
    id: str
    recording: Path


def archive_files(bm, location, *paths, **options):
    return [StoredFile(*line.split(" ", 3)) for line in bm("archive", location, *paths, **options).stdout.splitlines()]


def list_archived_files(store):
    return sorted(path for path in (store / "archive").rglob("*") if path.is_file())


def write_recording(path, execution, identity):
    """Writes the branches of `execution` as a collector would for a binary whose ID is `identity`."""
    build_id, _, code_id = identity.replace("none", "").partition("-")
    (mapping,) = (mapping[:3] for mapping in execution.maps if mapping[3] == str(execution.program))
    record = EVENT.encode_mmap(PID, 2, *mapping, DEPLOYED_PATH, build_id=bytes.fromhex(build_id))
    if code_id:
        kind, misc = struct.unpack_from("<IH", record)
        suffix = pd.pack_words(CODE_ID_MAGIC, int(code_id, 16))
        record = pd.encode_record(kind, record[8:-16] + suffix + record[-16:], misc)
    stacks = (execution.branches[end - 32:end][::-1] for end in range(32, len(execution.branches), 13))
    path.write_bytes(pd.encode_recording([EVENT], [record, *(EVENT.encode_sample(PID, 5, stack[0][1], stack)
                                                             for stack in stacks)]))
    return path


@pytest.fixture(scope="module")
def build_release(bm, compile_program, stepper, stepped_execution, tmp_path_factory):
    def build_and_trace(*flags):
        program = compile_program("stepped.c", "-fPIE", "-pie", stepped_execution.library, *flags, name="app")
        execution = single_step.trace_program(stepper, program)
        identity = archive_files(bm, tmp_path_factory.mktemp("archive"), program)[-1].id
        return Release(execution, program, identity, write_recording(program.with_name("id.data"), execution, identity))
    return build_and_trace


@pytest.fixture(scope="module")
def release(build_release):
    return build_release()


@pytest.fixture(scope="module")
def second_release(build_release):
    return build_release("-falign-functions=128")


@pytest.fixture(scope="module")
def next_program(compile_program, stepped_execution):
    """A build that is never profiled."""
    return compile_program("stepped.c", "-fPIE", "-pie", stepped_execution.library, "-falign-functions=64",
                           "-falign-loops=32", "-Wl,-q", name="app")


@pytest.fixture(scope="module")
def expected_profile(bm, release):
    return bm.export_profile("llvm", release.recording, "-b", release.program)


@pytest.fixture(scope="module")
def template_store(bm, release, tmp_path_factory):
    with Service(bm, tmp_path_factory.mktemp("template")) as service:
        service.ingest_recording(release.recording, "--service", "shop")
        return service.store


@pytest.fixture
def store(template_store, service):
    """A store with the windows of `release`, and no archive."""
    return shutil.copytree(template_store, service.store)


def rewrite_program(release, directory, commands):
    """Copies the program to `directory`/build and runs the shell `commands` there. Returns that directory."""
    (directory / "build").mkdir()
    shutil.copy(release.program, directory / "build")
    run_command("sh", "-ec", commands, cwd=directory / "build")
    return directory / "build"


def export_without_binary(bm, source, directory, **options):
    bm("convert", source, "-f", "llvm", "-o", directory / "out", **options)
    (path,) = (directory / "out").iterdir()
    return path.read_bytes()


def write_variant(path, instruction, **options):
    """Writes a binary with BUILD_ID whose code ends with `instruction`."""
    write_binary(path, build_id=BUILD_ID, symbols=SYMBOLS, **options)
    with path.open("r+b") as file:
        file.seek(0x8f00)
        file.write(instruction)
    return path


class TestStore:
    def test_convert_finds_archived_binary(self, bm, store, release, expected_profile, tmp_path):
        assert "branchmill archive" in bm("convert", store, "-f", "llvm", "-o", tmp_path / "out", status=1).stderr
        windows = list_windows(store)
        for _ in range(2):
            assert archive_files(bm, store, release.program, release.program) == [
                ("binary", release.id, str(release.program.stat().st_size), str(release.program))]
        (path,) = list_archived_files(store)
        assert path.name == "app" and path.read_bytes() == release.program.read_bytes()
        assert export_without_binary(bm, store, tmp_path) == expected_profile
        assert list_windows(store) == windows

    def test_optimize_finds_archived_binary(self, bm, require_tool, store, release, next_program, tmp_path):
        require_tool("llvm-bolt-22")
        command = "optimize", next_program, store, "-o", tmp_path / "optimized"
        assert "branchmill archive" in bm(*command, status=1).stderr
        bm("archive", store, release.program)
        bm(*command)
        assert ".note.bolt_info" in run_command("readelf", "-SW", tmp_path / "optimized")

    def test_printed_id_equals_recorded_ids(self, bm, native_execution, compile_program, output_path, tmp_path):
        (tmp_path / "loop.c").write_text("int main(void) { for (volatile long i = 0; i < 50000000; i++); }")
        program = compile_program(tmp_path / "loop.c")
        bm("record", "-o", output_path, "--", program)
        (binary,) = (binary for binary in bm.get_report(output_path)["binaries"] if binary["path"] == str(program))
        assert archive_files(bm, tmp_path / "store", program)[0].id == f"{binary['build_id']}-{binary['code_id']}"

    @pytest.mark.parametrize("commands, names, expected_kinds", [
        (f"{EXTRACT_DEBUG}; {ADD_DEBUG_LINK}", ["app"], ["debug", "binary"]),
        (EXTRACT_DEBUG, ["app", "app.debug"], ["binary", "debug"]),
        ("cp app full; strip app", ["full", "app"], ["binary", "binary"]),
        ("cp app full; strip --strip-debug app", ["app", "full"], ["binary", "binary"]),
        ("cp app other; dwz -m common.debug app other", ["app"], ["debug", "binary"]),
        ("cp app other; dwz -5 -m common.debug app other; mv common.debug moved", ["app", "moved"],
         ["binary", "debug"]),
        (f"{REMOVE_BUILD_ID}; {EXTRACT_DEBUG}; {ADD_DEBUG_LINK}; mv app.debug moved", ["moved", "app"],
         ["debug", "binary"]),
        (f"{REMOVE_BUILD_ID}; cp app full; strip app", ["full", "app"], ["binary", "binary"]),
    ])
    def test_debug_information_is_found_in_archive(self, bm, require_tool, service, template_store, release,
                                                   expected_profile, tmp_path, commands, names, expected_kinds):
        if "dwz" in commands:
            require_tool("dwz")
        directory = rewrite_program(release, tmp_path, commands)
        stored = archive_files(bm, service.store, *names, cwd=directory)
        assert [file.kind for file in stored] == expected_kinds
        if REMOVE_BUILD_ID in commands:
            assert stored[-1].id.startswith("none-")
            service.ingest_recording(write_recording(tmp_path / "none.data", release.execution, stored[-1].id))
        else:
            shutil.copytree(template_store, service.store, dirs_exist_ok=True)
        program = (directory / "app").rename(tmp_path / "app")
        shutil.rmtree(directory)
        assert export_without_binary(bm, service.store, tmp_path) == expected_profile
        assert bm.export_profile("llvm", service.store, "-b", program) == expected_profile

    def test_report_and_diff_find_archived_symbols(self, bm, store, release, tmp_path):
        program = rewrite_program(release, tmp_path, "strip app") / "app"
        assert "has no symbols" in bm("archive", store, program).stderr
        bm("archive", store, release.program)
        assert "fibonacci" in bm("report", store, "-b", program).stdout
        assert bm("diff", release.recording, store, "-b", program).stdout == \
            bm("diff", release.recording, store, "-b", release.program).stdout

    def test_package_is_archived_with_its_binary(self, bm, require_tool, build_release, service, tmp_path):
        split = build_release("-gsplit-dwarf")
        expected = bm.export_profile("llvm", split.recording, "-b", split.program)
        directory = rewrite_program(split, tmp_path, f"{require_tool('llvm-dwp-22')} -e app -o app.dwp")
        (dwo_path,) = split.program.parent.glob("*.dwo")
        dwo_path.unlink()
        stored = archive_files(bm, service.store, "app.dwp", "app", cwd=directory)
        assert [file[:2] for file in stored] == [("dwp", split.id), ("binary", split.id)]
        (directory / "app").unlink()
        assert "next to its binary" in bm("archive", service.store, directory / "app.dwp", status=1).stderr
        service.ingest_recording(split.recording)
        assert export_without_binary(bm, service.store, tmp_path) == expected
        assert bm.export_profile("llvm", service.store, "-b", split.program) == expected

    def test_builds_with_one_build_id_are_selected_by_code_id(self, bm, service, store, release, expected_profile,
                                                              start_http_server, tmp_path):
        other = rewrite_program(release, tmp_path, "objcopy --change-section-address .fini+4 app") / "app"
        stored = archive_files(bm, store, other, release.program)
        build_id = release.id.split("-")[0]
        assert stored[0].id != release.id and stored[0].id.startswith(build_id)
        assert export_without_binary(bm, store, tmp_path) == expected_profile
        error = start_http_server().get(f"/services/shop/profiles/app?target={build_id}", 422).text
        assert "ambiguous" in error and all(file.id in error for file in stored)

    def test_recording_without_code_id_needs_unique_build(self, bm, service, write_perf_data, tmp_path):
        service.ingest_recording(write_perf_data([encode_text_mapping(DEPLOYED_PATH, build_id=BUILD_ID),
                                                  encode_branch_sample(*EDGE)]))
        command = "convert", service.store, "-f", "propeller", "-o", tmp_path / "out"
        bm("archive", service.store, write_variant(tmp_path / "first", b"\xc3"))
        bm(*command)
        bm("archive", service.store, write_variant(tmp_path / "second", b"\xcc"))
        assert "the archive has several builds" in bm(*command, status=1).stderr

    def test_file_with_other_ids_is_skipped(self, bm, store, release, app, tmp_path):
        bm("archive", store, release.program)
        (path,) = list_archived_files(store)
        shutil.copyfile(app.path, path)
        stderr = bm("convert", store, "-f", "llvm", "-o", tmp_path / "out", status=1).stderr
        assert f"{path}: the file is not the profiled build" in stderr
        bm("archive", store, release.program)
        assert path.read_bytes() == release.program.read_bytes()

    def test_missing_store_is_created_with_restricted_modes(self, bm, release, tmp_path):
        store = tmp_path / "parent/store"
        assert "created the store directory" in bm("archive", store, release.program, umask=0).stderr
        assert {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in (store, *store.rglob("*"))} == \
            {(True, 0o750), (False, 0o640)}

    def test_root_writes_as_owner_of_store(self, bm, release, tmp_path):
        store = tmp_path / "store"
        store.mkdir(0o750)
        try:
            os.chown(store, 1234, 5678)
        except OSError:
            pytest.skip("changing a file's owner needs root")
        tmp_path.chmod(0o700)
        for _ in range(2):
            bm("archive", store, release.program, umask=0o077)
        assert {(path.stat().st_uid, path.stat().st_gid, stat.S_IMODE(path.stat().st_mode))
                for path in store.rglob("*")} == {(1234, 5678, 0o750), (1234, 5678, 0o640)}

    def test_unusable_files_do_not_affect_others(self, bm, release, tmp_path):
        store, text = tmp_path / "store", tmp_path / "notes.txt"
        text.write_text("text")
        unidentified = write_binary(tmp_path / "unidentified", build_id=b"").path
        stderr = bm("archive", store, text, tmp_path / "absent", tmp_path, unidentified, status=1).stderr
        assert stderr.count("not an ELF file") == 2 and "absent: cannot read" in stderr
        assert "neither a build ID nor a code ID" in stderr and not store.exists()
        assert release.id in bm("archive", store, text, release.program, status=1).stdout
        assert "first argument is a store" in bm("archive", release.program, release.program, status=1).stderr
        assert "at least one BINARY" in bm("archive", store, status=2).stderr

    def test_failed_write_leaves_no_file(self, bm, require_tool, release, tmp_path):
        prefix = ["sh", "-c", 'trap "" XFSZ; exec "$@"', "sh", require_tool("prlimit"), "--fsize=4096"]
        assert "File too large" in bm("archive", tmp_path, release.program, prefix=prefix, status=1).stderr
        assert not list_archived_files(tmp_path)

    def test_concurrent_writers_do_not_disturb_server(self, bm, service, store, release, expected_profile,
                                                      start_http_server, tmp_path):
        client = start_http_server("--max-size", 1)
        padding = f"truncate -s {2 << 20} app"
        stripped = rewrite_program(release, tmp_path, f"strip app; {padding}") / "app"
        writers = [service.start_process("archive", store, path, stdout=subprocess.DEVNULL)
                   for path in (release.program, stripped) * 2]
        for writer in writers:
            writer.wait_for_exit()
        assert client.get("/services/shop/profiles/app?format=llvm").body == expected_profile
        client.server.stop()
        service.drain_rings("--max-size", 1)
        assert len(list_archived_files(store)) == 2
        assert export_without_binary(bm, store, tmp_path) == expected_profile


class Bucket:
    """A key prefix behind `proxy`. Commands download to the directory `downloads`."""

    def __init__(self, seaweed, proxy, downloads):
        self.seaweed, self.prefix, self.downloads = seaweed, next(UNIQUE_PREFIXES), downloads
        self.url = f"s3://{BUCKET}/{self.prefix}"
        self.environment = s3_server.make_environment(proxy.endpoint, TMPDIR=downloads)

    def copy_windows(self, store):
        for window in list_windows(store):
            assert self.seaweed.put_object(f"{self.prefix}/{window.path.relative_to(store)}", window.path.read_bytes())


@pytest.fixture
def bucket(seaweed, proxy, template_store, tmp_path):
    seaweed.wait_for_volumes()
    (tmp_path / "downloads").mkdir()
    instance = Bucket(seaweed, proxy, tmp_path / "downloads")
    instance.copy_windows(template_store)
    yield instance
    assert not list(instance.downloads.iterdir())


def is_archive_download(handler):
    return handler.command == "GET" and "/archive/" in handler.path and not handler.is_listing


class TestBucket:
    def test_writer_needs_no_read_access(self, bm, bucket, release, expected_profile, tmp_path):
        directory = rewrite_program(release, tmp_path, f"{REMOVE_BUILD_ID.replace('app', 'app other')}; "
                                                       f"{EXTRACT_DEBUG}; {ADD_DEBUG_LINK}")
        reader, writer = ({**bucket.environment, "AWS_ACCESS_KEY_ID": key}
                          for key in (s3_server.READER, s3_server.WRITER))
        assert "HTTP 403" in bm("archive", bucket.url, directory / "app", env=reader, status=1).stderr
        bm("archive", bucket.url, directory / "app", directory / "other", env=writer)
        assert export_without_binary(bm, bucket.url, tmp_path, env=reader) == expected_profile

    def test_convert_maps_archived_build_to_target(self, bm, bucket, release, next_program):
        bm("archive", bucket.url, release.program, env=bucket.environment)
        assert bm.export_profile("llvm", bucket.url, "--target", next_program, env=bucket.environment) == \
            bm.export_profile("llvm", release.recording, "--target", next_program, "-b", release.program)

    def test_large_file_is_transferred_in_parts_with_retries(self, bm, bucket, proxy, release, expected_profile,
                                                             tmp_path):
        program = rewrite_program(release, tmp_path, f"truncate -s {PART_SIZE + 1} app") / "app"
        failed_requests = set()

        def fail_first_attempt(handler):
            request = handler.command, handler.path, handler.headers["Range"]
            if request in failed_requests:
                relay_response(handler)
            elif handler.command == "POST" and "uploadId" in handler.path:
                handler.write_response(200, b"<Error><Code>InternalError</Code></Error>")
            else:
                handler.write_response(500)
            failed_requests.add(request)

        proxy.fault = fail_first_attempt
        bm("archive", bucket.url, program, env=bucket.environment)
        assert [request.split()[0] for request in proxy.requests[::2]] == ["POST", "PUT", "PUT", "POST"]
        assert export_without_binary(bm, bucket.url, tmp_path, env=bucket.environment) == expected_profile

    @pytest.mark.parametrize("is_modified, expected_error", [(False, "HTTP 403"), (True, "was modified")])
    def test_failed_multipart_upload_is_aborted(self, bm, bucket, proxy, release, tmp_path, is_modified,
                                                expected_error):
        program = rewrite_program(release, tmp_path, f"truncate -s {PART_SIZE + 1} app") / "app"

        def disturb_part(handler):
            if handler.command == "PUT" and not is_modified:
                return handler.write_response(403)
            with program.open("r+b") as file:
                file.seek(PART_SIZE)
                file.write(b"\1")
            return relay_response(handler)

        proxy.fault = disturb_part
        assert expected_error in bm("archive", bucket.url, program, env=bucket.environment, status=1).stderr
        assert [request.split()[0] for request in proxy.requests] == ["POST", "PUT", "DELETE"]

    def test_corrupt_download_is_skipped(self, bm, bucket, proxy, release, tmp_path):
        def corrupt_download(handler):
            status, body = handler.forward_request()
            handler.write_response(status, body.replace(b"fibonacci", b"fibonaccj"))

        bm("archive", bucket.url, release.program, env=bucket.environment)
        proxy.fault = corrupt_download
        stderr = bm("convert", bucket.url, "-f", "llvm", "-o", tmp_path / "out", env=bucket.environment,
                    status=1).stderr
        assert re.search(f"{bucket.url}/archive/.*/app: corrupt", stderr)

    def test_killed_download_leaves_no_file(self, bm, service, bucket, proxy, release, tmp_path):
        bm("archive", bucket.url, release.program, env=bucket.environment)
        proxy.requests.clear()
        proxy.fault = lambda handler: (s3_server.stall_request if is_archive_download(handler)
                                       else relay_response)(handler)
        reader = service.start_process("convert", bucket.url, "-f", "llvm", "-o", tmp_path / "out",
                                       env=bucket.environment)
        wait_until(lambda: any(request.endswith("/app") for request in proxy.requests))
        reader.kill()

    def test_server_finds_files_in_upload_bucket(self, bm, bucket, proxy, store, release, expected_profile,
                                                 start_http_server):
        client = start_http_server("--push", bucket.url, env=bucket.environment)
        path = "/services/shop/profiles/app?format=llvm"
        assert "branchmill archive" in client.get(path, 422).text
        bm("archive", bucket.url, release.program, env=bucket.environment)
        assert client.get(path).body == client.get(f"{path}&target={release.id}").body == expected_profile
        proxy.requests.clear()
        proxy.fault = s3_server.stall_request
        with client.send_request(path):
            wait_until(lambda: proxy.requests)
            client.server.stop()
        assert len(proxy.requests) == 1


class TestServiceEndpoint:
    @pytest.fixture(scope="class")
    def client(self, bm, release, second_release, tmp_path_factory):
        with Service(bm, tmp_path_factory.mktemp("service")) as service:
            service.ingest_recording(release.recording, "--service", "shop", "--host", "first")
            service.ingest_recording(second_release.recording, "--service", "shop", "--host", "second")
            service.ingest_recording(release.execution.stacks, "--service", "mail")
            renamed = shutil.copy(second_release.program, service.store.with_name("renamed"))
            bm("archive", service.store, release.program, renamed)
            client = HttpClient(service.start_server("--listen", 0))
            client.store = service.store
            yield client
            client.server.stop()

    def test_single_build_needs_no_target(self, bm, client, release, expected_profile):
        response = client.get("/services/shop/profiles/app?format=llvm&host=first&target=")
        assert response.body == expected_profile and "too few" in response.headers["Branchmill-Warning"]
        assert response.headers.get_filename().startswith(f"app-{release.id[:12]}.")

    def test_file_name_selects_one_binary_of_service(self, bm, client):
        report = bm.get_report("-", input=client.get("/services/mail/profiles/lib%73tepped.so").body)
        assert [Path(binary["path"]).name for binary in report["binaries"]] == ["libstepped.so"]

    def test_several_builds_without_target_are_listed(self, client, release, second_release):
        error = client.get("/services/shop/profiles/app?format=llvm", 422).text
        assert "target=ID" in error and release.id in error and second_release.id in error

    def test_target_can_be_the_profiled_build(self, client, release, expected_profile):
        build_id = release.id.split("-")[0]
        for path in (f"/services/shop/profiles/app?host=first&target={build_id.upper()}",
                     f"/profiles/{build_id}?target={release.id}"):
            assert client.get(f"{path}&format=llvm").body == expected_profile

    @pytest.mark.parametrize("format_name", ["llvm", "bolt-fdata"])
    def test_all_builds_are_mapped_to_target(self, bm, client, release, second_release, next_program, format_name):
        (target,) = archive_files(bm, client.store, next_program)
        expected = bm.export_profile(format_name, release.recording, second_release.recording, "--target", next_program,
                                     "-b", release.program, "-b", second_release.program)
        path = f"/services/shop/profiles/app?format={format_name}&since=7d&target={target.id}"
        response = client.get(path)
        assert response.body == expected != client.get(f"{path}&host=first").body
        assert response.headers.get_filename().startswith(f"app-{target.id[:12]}.")
        assert bm.export_profile(format_name, client.store, "--service", "shop", "--since", "7d",
                                 "--target", next_program) == expected

    def test_target_archived_under_another_name_gets_all_builds(self, bm, client, release, second_release):
        response = client.get(f"/services/shop/profiles/app?target={second_release.id}")
        assert bm.export_profile("llvm", "-", "-b", second_release.program, input=response.body) == \
            bm.export_profile("llvm", release.recording, second_release.recording, "--target", second_release.program,
                              "-b", release.program)

    def test_unrelated_target_is_rejected(self, bm, client, stepper):
        (target,) = archive_files(bm, client.store, stepper)
        error = client.get(f"/services/shop/profiles/app?format=llvm&target={target.id}", 422).text
        assert error.startswith(f"target={target.id}: ") and "not a build of the same program" in error

    @pytest.mark.parametrize("path, status, expected_error", [
        *((path, 404, "expected /services/SERVICE/profiles/FILE_NAME")
          for path in ("", "shop", "shop/profiles/", "shop/binaries/app", "shop/profiles/absent/app")),
        ("a%20b/profiles/app", 400, "service takes 1 to 63"),
        (f"{'a' * 200}/profiles/app", 400, "service takes 1 to 63"),
        ("shop/profiles/app?service=mail", 400, "the path selects the service"),
        ("other/profiles/app", 404, "no window of the service other is in the store"),
        ("shop/profiles/app?until=1d", 404, "matches the time and host filters"),
        ("shop/profiles/%1b%0a", 404, '"\\x1b\\x0a"; the names are:\n  app\n'),
        ("shop/profiles/app?format=pdf", 400, "unknown format"),
        *((f"shop/profiles/app?target={target}", 400, "target takes BUILD_ID")
          for target in ("abc", "none", "../HEAD", "ab-12", "none-0000000000000000", "-0123456789abcdef")),
        ("shop/profiles/app?target=abcd", 422, "target=abcd: this server has no file of that build"),
    ])
    def test_invalid_request_returns_error_message(self, client, path, status, expected_error):
        assert expected_error in client.get(f"/services/{path}", status).text

    def test_request_needs_token(self, client):
        client.get("/services/shop/profiles/app?host=first", 401, Authorization=None)
