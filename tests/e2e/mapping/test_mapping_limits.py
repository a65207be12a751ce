"""The work of mapping is linear in the size of a function.

BLOCK_COUNT is so large that quadratic work would exceed the timeout of run_with_memory_limit.
"""

import json
import platform
import re

import pytest

from support.single_step import run_command

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the programs are x86-64 assembly")

BLOCK_COUNT = 100_000


def generate_diamonds(constants):
    return "".join(f"cmp ${constant}, %edi\ns{index}: je t{index}\ninc %eax\nt{index}:\n"
                   for index, constant in enumerate(constants)) + "ret\n.size hot, .-hot\n"


def generate_cases(constants):
    return (f"cmp ${len(constants) - 1}, %rdi\nja 1f\n" + "".join(f"s{index}:\n" for index in range(len(constants)))
            + "jmp *table(,%rdi,8)\n"
            + "".join(f"t{index}: add ${constant}, %eax\njmp hot\n" for index, constant in enumerate(constants))
            + "1: ret\n.size hot, .-hot\n.section .rodata\ntable:\n"
            + "".join(f".quad t{index}\n" for index in range(len(constants))))


def generate_fragments(constants):
    return ("".join(f"cmp ${constant}, %edi\ns{index}: je t{index}\n.Lback{index}:\n"
                    for index, constant in enumerate(constants)) + "ret\n.size hot, .-hot\n"
            + "".join(f".type hot.__part.{index}, @function\nhot.__part.{index}:\nt{index}: inc %eax\n"
                      f"jmp .Lback{index}\n.size hot.__part.{index}, .-hot.__part.{index}\n"
                      for index in range(len(constants))))


@pytest.mark.parametrize("generate_body", [generate_diamonds, generate_cases, generate_fragments])
def test_function_with_many_blocks(run_with_memory_limit, builds, generate_body, tmp_path):
    """Each body has the taken branches from the label sN to the label tN. Half of the blocks are equal."""
    constants = [1000 + min(index, BLOCK_COUNT // 2) for index in range(BLOCK_COUNT)]
    old, new = (builds.compile_text(f".globl hot\n.type hot, @function\nhot: {prologue}\n{generate_body(constants)}",
                                    "cc", "-nostdlib", "-static", "-Wl,-e,hot", suffix=".s")
                for prologue in ("", "test %esi, %esi\njs 0f\nxor $5, %ecx\n0:"))
    listing = run_command("nm", "--no-sort", old.program)
    labels = {name: int(address, 16) for address, name in re.findall(r"(\w+) t (\w+)", listing)}
    lines = [f"B {labels[f's{index}']:x} {labels[f't{index}']:x} 10 0\n" for index in range(BLOCK_COUNT)]
    (tmp_path / "input").write_text("".join(lines))
    result = run_with_memory_limit("report", "--json", tmp_path / "input", "-b", old.program, "--target", new.program)
    assert json.loads(result.stdout)["target"]["matched"] > 90
