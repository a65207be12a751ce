"""Object storage on the loopback interface: a SeaweedFS server and a fault-injecting proxy."""

import contextlib
import http.client
import http.server
import json
import os
import shutil
import socket
import subprocess
import threading
from pathlib import Path
from urllib.parse import quote

from support.service import COMMAND_TIMEOUT, wait_until

LOOPBACK = "127.0.0.1"
KEY, SECRET = "tester", "not/a+real=secret"
READER, WRITER = "reader", "writer"
BUCKET = "profiles"
INLINE_MAX = 1 << 16  # The filer stores smaller objects inline, without a volume.


def find_weed():
    """Returns the path of SeaweedFS in the cache directory of scripts/setup or on PATH, or None."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return shutil.which("weed", path=cache / "branchmill/seaweedfs/bin") or shutil.which("weed")


def make_environment(endpoint, **overrides):
    """Returns os.environ with test credentials and no proxy settings. An override of None removes a variable."""
    variables = {name: value for name, value in os.environ.items()
                 if not name.startswith(("AWS_", "WEED_")) and not name.lower().endswith("_proxy")}
    variables |= {"AWS_ENDPOINT_URL": endpoint, "AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET, **overrides}
    return {name: str(value) for name, value in variables.items() if value is not None}


def find_free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server((LOOPBACK, 0))).getsockname()[1] for _ in range(count)]


def send_request(port, method, target, body=None, headers=(), response_headers=None):
    """Returns (status, body), and appends the response's ETag header to the list `response_headers`."""
    with contextlib.closing(http.client.HTTPConnection(LOOPBACK, port, timeout=30)) as connection:
        connection.request(method, target, body, dict(headers))
        response = connection.getresponse()
        if response_headers is not None and "ETag" in response.headers:
            response_headers.append(("ETag", response.headers["ETag"]))
        return response.status, response.read()


class Seaweed(contextlib.AbstractContextManager):
    """An S3 server that verifies signatures. put_object() and get_object() use its unauthenticated filer API."""

    def __init__(self, weed, directory):
        names = [f"{component}.port{kind}" for component in ("master", "volume", "filer", "s3")
                 for kind in ("", ".grpc")]
        self.ports = ports = dict(zip(names, find_free_ports(len(names))))
        self.port, self.filer_port = ports["s3.port"], ports["filer.port"]
        self.endpoint = f"http://{LOOPBACK}:{self.port}"
        permissions = {KEY: ["Admin", "Read", "List", "Write"], READER: ["Read", "List"], WRITER: ["Write"]}
        (directory / "s3.json").write_text(json.dumps({"identities": [
            {"name": key, "credentials": [{"accessKey": key, "secretKey": SECRET}], "actions": actions}
            for key, actions in permissions.items()]}))
        self.log_path = directory / "log"
        with self.log_path.open("w") as log:
            self.process = subprocess.Popen(
                [weed, "-logtostderr", "server", "-dir=.", f"-ip={LOOPBACK}", f"-ip.bind={LOOPBACK}",
                 "-master.telemetry=false", "-master.peers=none", "-master.volumeSizeLimitMB=1024",
                 "-volume.minFreeSpace=10MiB", "-filer", "-filer.localSocket=filer.sock",
                 f"-filer.saveToFilerLimit={INLINE_MAX}", "-s3", "-s3.config=s3.json",
                 "-s3.localSocket=s3.sock", "-s3.port.iceberg=0", *(f"-{name}={port}" for name, port in ports.items())],
                cwd=directory, stdin=subprocess.DEVNULL, stdout=log, stderr=log,
                env=make_environment(None, AWS_ACCESS_KEY_ID=None, AWS_SECRET_ACCESS_KEY=None, HOME=directory))

    def is_ready(self):
        assert self.process.poll() is None, self.log_path.read_text()
        with contextlib.suppress(ConnectionError):
            return send_request(self.port, "GET", "/")[0] == 403 and self.put_object("ready", b"yes")

    def wait_until_ready(self):
        wait_until(self.is_ready, log_path=self.log_path)

    def wait_for_volumes(self):
        """Waits for two successful uploads, because SeaweedFS 4.18 accepts only one in its first 15 s."""
        for _ in range(2):
            wait_until(lambda: self.put_object("ready", bytes(2 * INLINE_MAX)), log_path=self.log_path)

    def __exit__(self, *error):
        self.process.kill()
        self.process.wait(COMMAND_TIMEOUT)
        for name, port in self.ports.items():  # SeaweedFS has no option for these socket paths.
            Path(f"/tmp/seaweedfs-{name.split('.')[0]}-grpc-{port}.sock").unlink(missing_ok=True)

    def put_object(self, key, data):
        return send_request(self.filer_port, "PUT", quote(f"/buckets/{BUCKET}/{key}"), data)[0] == 201

    def get_object(self, key):
        """Returns the contents of the object `key`, or None if it does not exist."""
        status, data = send_request(self.filer_port, "GET", quote(f"/buckets/{BUCKET}/{key}"))
        return data if status == 200 else None


class ProxyHandler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward_request(self, body=None):
        """Returns the upstream (status, body). The Host header is preserved because it is signed."""
        return send_request(self.server.upstream, self.command, self.path, body or self.body, self.headers.items(),
                            self.upstream_headers)

    def write_response(self, status, body=b"", length=None, headers=()):
        self.send_response(status)
        for name, value in (("Content-Length", length or len(body)), *self.upstream_headers, *headers):
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)
        self.close_connection = bool(length)

    def do_GET(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.is_listing, self.upstream_headers = "list-type=" in self.path, []
        self.server.requests.append(f"{self.command} {self.path}")
        self.server.fault(self)

    do_PUT = do_POST = do_DELETE = do_GET

    def log_message(self, *args):
        pass


def relay_response(handler):
    handler.write_response(*handler.forward_request())


def respond_slow_down(handler):
    handler.write_response(503, b"<Error><Code>SlowDown</Code><Message>Please wait.</Message></Error>")


def stall_request(handler):
    handler.rfile.read()  # Blocks until the client disconnects.
    handler.close_connection = True


def drop_response(handler):
    handler.forward_request()
    handler.close_connection = True


def truncate_response(handler):
    status, body = handler.forward_request()
    handler.write_response(status, body[:len(body) // 2], length=len(body) + 1)


class Proxy(http.server.ThreadingHTTPServer):
    """Calls `fault` with the ProxyHandler of each request, and appends the method and path to `requests`."""

    request_queue_size = 128

    def __init__(self, upstream):
        super().__init__((LOOPBACK, 0), ProxyHandler)
        self.upstream, self.fault, self.requests = upstream, relay_response, []
        self.endpoint = f"http://{LOOPBACK}:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def handle_error(self, *args):
        """Ignores errors, because tests disconnect and kill clients at arbitrary times."""
