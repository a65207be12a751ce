"""Fixtures of the mapping tests."""

import pytest

from traced_builds import BLOCK_MAP, CLANG, BuildFactory


@pytest.fixture(autouse=True)
def skip_plain_test_if_sanitized(bm, request):
    if bm.is_sanitized and request.node.get_closest_marker("plain"):
        pytest.skip("too many builds or blocks for a sanitized build")


@pytest.fixture(scope="session")
def builds(require_tool, stepper, tmp_path_factory):
    return BuildFactory(require_tool, stepper, tmp_path_factory)


@pytest.fixture(scope="session")
def old(builds):
    return builds.compile(*CLANG, *BLOCK_MAP, "-g", "-Wl,-q")


@pytest.fixture(scope="session")
def edited(builds):
    return builds.compile(*CLANG, *BLOCK_MAP, "-g", "-Wl,-q", "-DEDITED")
