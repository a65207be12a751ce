"""Runs the commands of docs/llvm.md and docs/rust.md, and checks what the compilers made of the profiles."""

import re
import shutil

import pytest

from support import doc_examples
from support.paths import PROGRAMS
from support.single_step import run_command

ITERATION_COUNT = 100_000_000
# Fixes the sampling frequency, and adds diagnostics that do not change the generated code.
WRAPPERS = """
branchmill() {
    if [ "$1" = record ]; then command branchmill record -F 1000 "${@:2}" $WORKLOAD; else command branchmill "$@"; fi
}
clang-22() { command clang-22 "$@" -Rpass='pgo-icall-prom|sample-profile-inline' -Rpass-analysis=sample-profile; }
rustc() { command rustc "$@" -Cremark=sample-profile -Cremark=pgo-icall-prom; }
cargo() { RUSTFLAGS+=" -Cremark=sample-profile -Cremark=pgo-icall-prom" command cargo --offline "$@"; }
"""
PROMOTION_REMARK = r"app\.c:\d+:\d+: remark: Promote indirect call to \S*hash_key"


@pytest.fixture
def run_clang_recipe(bm, sampling_privileges, require_tool, tmp_path):
    """run_clang_recipe(heading, prelude) runs a section of llvm.md on merged_calls.c, and returns its stderr."""
    require_tool("clang-22")
    shutil.copy(PROGRAMS / "merged_calls.c", tmp_path / "app.c")

    def run_section(heading, prelude=""):
        result = doc_examples.run_commands(bm, "llvm.md", tmp_path, heading,
                                           prelude=f"WORKLOAD={ITERATION_COUNT}{WRAPPERS}{prelude}")
        assert run_command(tmp_path / "app.opt", 1000) == run_command(tmp_path / "app", 1000)
        assert re.search(r"remark: Applied [1-9]\d+ samples", result.stderr)
        return result.stderr
    return run_section


def test_first_recipe_promotes_indirect_call(run_clang_recipe):
    assert re.search(PROMOTION_REMARK, run_clang_recipe("From first build to optimized binary"))


def test_context_recipe_inlines_callee_by_its_context(run_clang_recipe):
    """The profiled build did not inline hash_key(), so only call stacks can nest it under its caller."""
    remarks = run_clang_recipe("With pseudo probes and call stacks")
    assert re.search(PROMOTION_REMARK, remarks)
    assert re.search(r"hash_key\S*' inlined into '\S*decode_key\S*' to match profiling context", remarks)


def test_llvm_profgen_recipe_applies_counts_by_probe(run_clang_recipe, require_tool):
    require_tool("llvm-profgen-22")
    assert "ProbeId=" in run_clang_recipe("Through llvm-profgen")


@pytest.mark.parametrize("heading, source, optimized_program", [
    ("With rustc", "app.rs", "app.opt"),
    ("With Cargo", "src/main.rs", "target/release/app"),
])
def test_rust_recipe_promotes_trait_object_call(bm, sampling_privileges, require_tool, tmp_path, heading, source,
                                                optimized_program):
    for name in "rustc", "cargo":
        require_tool(name)
    (tmp_path / "src").mkdir()
    (tmp_path / "Cargo.toml").write_text('[package]\nname = "app"\nedition = "2021"\n')
    text = (PROGRAMS / "generic.rs").read_text()
    (tmp_path / source).write_text(text.replace("raise(5)", "raise(0)").replace("0..30", "0..15000"))
    remarks = doc_examples.run_commands(bm, "rust.md", tmp_path, heading, prelude=WRAPPERS).stderr
    assert "most popular destination" in remarks
    assert re.search(r"Promote indirect call to \S*Collatz", remarks)
    run_command(tmp_path / optimized_program)
