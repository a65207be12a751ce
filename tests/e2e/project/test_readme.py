"""Runs the README's example, which records a program and optimizes it with BOLT."""

import platform
import re

import pytest

from support import doc_examples


@pytest.mark.plain
@pytest.mark.threaded
def test_readme_example_produces_optimized_binary(bm, sampling_privileges, require_tool, tmp_path):
    if platform.machine() != "x86_64":
        pytest.skip("branch samples without hardware support require x86-64")
    require_tool("llvm-bolt-22")
    (tmp_path / "scripts").symlink_to(doc_examples.DOCS.parent / "scripts")
    result = doc_examples.run_commands(bm, "../README.md", tmp_path, "From a program to a faster one")
    assert re.search(r"applied the profile to [2-9] of \d+ functions", result.stderr)
    assert re.fullmatch(r"below \d+: \d+ primes, \d+ Collatz steps", result.stdout.splitlines()[-1])
