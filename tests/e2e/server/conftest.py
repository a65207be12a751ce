"""Fixtures that the server's tests share."""

import pytest

from support import s3_server
from support.http_client import HttpClient


@pytest.fixture(scope="session")
def seaweed(tmp_path_factory):
    weed = s3_server.find_weed() or pytest.skip("SeaweedFS is not installed; `scripts/setup test` needs micromamba")
    with s3_server.Seaweed(weed, tmp_path_factory.mktemp("seaweed")) as server:
        server.wait_until_ready()
        yield server


@pytest.fixture
def proxy(seaweed):
    with s3_server.Proxy(seaweed.port) as instance:
        yield instance


@pytest.fixture
def start_http_server(service):
    """start_http_server(*flags) starts a server on loopback and returns its client. Teardown asserts exit status 0."""
    servers = []

    def start_server(*flags, **options):
        servers.append(service.start_server("--listen", 0, *flags, **options))
        return HttpClient(servers[-1])
    yield start_server
    for server in servers:
        server.stop()
