"""`branchmill optimize`, with the real llvm-bolt and with scripts that stand in for it."""

import os
import re
import shlex
import shutil
import signal
import struct
import subprocess
from pathlib import Path

import pytest

from support import doc_examples, single_step
from support.paths import PROGRAMS
from support.sample_recordings import EVENT, PID
from support.service import COMMAND_TIMEOUT, kill_on_timeout, wait_until
from support.single_step import run_command

SYSROOT = "/usr/aarch64-linux-gnu"
SOURCE = PROGRAMS / "optimized.cpp"
BUILDS = {
    "pie": ["g++", "-g", "-fPIE", "-pie"],
    "fixed address": ["g++", "-fno-PIE", "-no-pie", "-Wl,--build-id=0x" + "ab" * 32],
    "labels in pie": ["g++", "-DLABELS", "-fPIE", "-pie"],
    "labels at fixed address": ["g++", "-DLABELS", "-fno-PIE", "-no-pie"],
    "split dwarf": ["clang++-22", "-g", "-gsplit-dwarf", "-Wl,--build-id=none"],
    "aarch64": ["clang++-22", "-g", "--ld-path=/usr/bin/ld.lld-22", "--target=aarch64-linux-gnu", "-no-pie"],
}
PROFILED_LINE = "BOLT-INFO: 4 out of 9 functions in the binary (44.4%) have non-empty execution profile"
STALE_LINES = ("BOLT-WARNING: 1 (25.0% of all profiled) function have invalid (possibly stale) profile.\n"
               "BOLT-WARNING: {0} out of 100 samples in the binary ({0}.0%) belong to functions with invalid "
               "(possibly stale) profile.")


@pytest.fixture(scope="module")
def get_execution(require_tool, stepper, tmp_path_factory):
    """get_execution(build) returns the cached Execution of SOURCE compiled with BUILDS[build]."""
    executions = {}

    def build_and_trace(build):
        if build not in executions:
            if build == "aarch64" and not Path(SYSROOT, "lib/libstdc++.so.6").exists():
                pytest.skip("libstdc++-12-dev-arm64-cross is not installed")
            compiler, *flags = BUILDS[build]
            program = tmp_path_factory.mktemp("optimized") / "app"
            run_command(require_tool(compiler), "-O2", "-Wl,-q,--build-id", *flags, SOURCE, "-o", program,
                        cwd=program.parent)
            executions[build] = (single_step.emulate_program(require_tool("qemu-aarch64"), program, "-L", SYSROOT)
                                 if build == "aarch64" else single_step.trace_program(stepper, program, "trace"))
        return executions[build]
    return build_and_trace


@pytest.fixture(scope="module")
def execution(get_execution):
    return get_execution("pie")


@pytest.fixture(scope="module")
def optimized_program(bm, require_tool, execution, tmp_path_factory):
    output = tmp_path_factory.mktemp("deployed") / "app"
    bm("optimize", execution.program, execution.stacks, "-o", output, "--bolt", require_tool("llvm-bolt-22"))
    return output


@pytest.fixture
def write_fake_bolt(tmp_path):
    """write_fake_bolt(script, version, name) writes tmp_path/bin/NAME, which runs the shell code `script`."""
    def write_script(script="exit 3", version=22, name="llvm-bolt"):
        path = tmp_path / "bin" / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(f'#!/bin/sh\n[ "$1" = --version ] && echo "LLVM version {version}.1.0" && exit\n{script}\n')
        path.chmod(0o755)
        return path
    return write_script


@pytest.fixture
def output(tmp_path):
    """A path in an empty directory."""
    (tmp_path / "output").mkdir()
    return tmp_path / "output/app"


def read_build_id(binary):
    return re.search(r"Build ID: (\w+)", run_command("readelf", "-n", binary))[1]


def read_section_names(binary):
    return set(re.findall(r"^ +\[ *\d+\] (\S+)", run_command("readelf", "-SW", binary), re.M))


def read_symbol_addresses(binary):
    return {name: int(address, 16) for address, name in re.findall(r"^(\w+) \w (.+)$", run_command("nm", binary), re.M)}


def assert_in_hot_text(binary, name):
    addresses = read_symbol_addresses(binary)
    assert addresses["__hot_start"] <= addresses[name] < addresses["__hot_end"]


def symbolize_function(require_tool, binary, name):
    address = hex(read_symbol_addresses(binary)[name])
    return run_command(require_tool("llvm-symbolizer-22"), "--verbose", "-e", binary, address)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.mark.parametrize("build, version", [("pie", 16), ("pie", 19), ("pie", 22), ("fixed address", 22),
                                            ("labels in pie", 22), ("labels at fixed address", 22),
                                            ("aarch64", 19), ("aarch64", 22)])
def test_output_runs_and_has_own_build_id(bm, require_tool, get_execution, output, build, version):
    execution = get_execution(build)
    result = bm("optimize", execution.program, execution.stacks, "-o", output,
                "--bolt", require_tool(f"llvm-bolt-{version}"))
    prefix = ["qemu-aarch64", "-L", SYSROOT] if build == "aarch64" else []
    assert run_command(*prefix, output) == run_command(*prefix, execution.program)
    assert_in_hot_text(output, "update_state")
    assert ".note.bolt_bat" in read_section_names(output)
    assert ("no readable address translation note" in result.stderr) == (version == 16)
    assert re.search(rf"BOLT {version} applied the profile to [2-9] of \d+ functions", result.stderr)
    assert ("computed jumps: _ZL14dispatch_labelj (1 of 1)" in result.stderr) == build.startswith("labels")
    input_id, output_id = read_build_id(execution.program), read_build_id(output)
    assert len(output_id) == len(input_id) and output_id[:8] != input_id[:8] and output_id[-8:-2] != input_id[-8:-2]
    assert f"build ID {output_id[:40]}" in result.stderr
    if "-g" in BUILDS[build]:
        assert SOURCE.name in symbolize_function(require_tool, output, "update_state")


def test_profile_of_optimized_build_optimizes_next_build(bm, stepper, optimized_program, output, tmp_path):
    deployed = shutil.copy(optimized_program, tmp_path / "deployed")
    recording = single_step.trace_program(stepper, deployed, "trace").stacks
    next_build = tmp_path / "next"
    run_command("g++", "-O2", "-DNEXT", "-Wl,-q,--build-id", SOURCE, "-o", next_build)
    result = bm("optimize", next_build, recording, "-b", deployed, "-o", output)
    assert re.search(r"applied the profile to [2-9] of \d+ functions", result.stderr)
    assert "discarded" not in result.stderr
    assert_in_hot_text(output, "update_state")
    # The compiler's block order is within a few counts of the best one, but BOLT splits off what did not run.
    assert " run_rounds.cold.0\n" in run_command("nm", output)
    assert run_command(output) == "release 2\n" + run_command(deployed)


def test_documented_stripping_keeps_symbols_and_note(bm, require_tool, execution, optimized_program, tmp_path):
    require_tool("llvm-objcopy-22")
    shutil.copy(optimized_program, tmp_path / "app.opt")
    doc_examples.run_commands(bm, "optimizing.md", tmp_path, "Debug information and stripping")
    deployed = tmp_path / "app.deployed"
    assert {".note.bolt_bat", ".debug_info"} & read_section_names(deployed) == {".note.bolt_bat"}
    assert SOURCE.name in symbolize_function(require_tool, deployed, "update_state")
    assert run_command(deployed) == run_command(execution.program)


def test_shared_object_runs(bm, require_tool, stepped_execution, output):
    require_tool("llvm-bolt-22")
    library = output.with_name(stepped_execution.library.name)
    bm("optimize", stepped_execution.library, stepped_execution.stacks, "-o", library)
    assert_in_hot_text(library, "fold")
    result = subprocess.run(["sh", "-c", 'trap "" TRAP; exec "$0"', stepped_execution.program], capture_output=True,
                            env=os.environ | {"LD_PRELOAD": str(library), "LD_DEBUG": "bindings"}, text=True,
                            timeout=COMMAND_TIMEOUT, check=True)
    assert f"to {library} [0]: normal symbol `fold'" in result.stderr


def test_split_dwarf_is_updated_from_objects_and_package(bm, require_tool, get_execution, output):
    require_tool("llvm-bolt-22")
    execution = get_execution("split dwarf")
    (object_file,) = execution.program.parent.glob("*.dwo")
    arguments = ["optimize", execution.program, execution.stacks, "-o", output]
    result = bm(*arguments)
    assert "has no build ID" in result.stderr and "Build ID" not in run_command("readelf", "-n", output)
    assert "Function start line" in symbolize_function(require_tool, output, "update_state")
    package = output.with_name("package")
    run_command(require_tool("llvm-dwp-22"), object_file, "-o", package)
    object_file.unlink()
    object_file.with_suffix(".dwo.dwo").unlink()
    assert "required DWO file(s) not found" in bm(*arguments, status=1).stderr
    shutil.move(package, execution.program.with_suffix(".dwp"))
    bm(*arguments)
    assert "Function start line" in symbolize_function(require_tool, output, "update_state")


def test_output_is_independent_of_file_names(bm, execution, optimized_program, tmp_path):
    (tmp_path / "@a, b").mkdir()
    binary = shutil.copy(execution.program, tmp_path / "@a, b/app")
    binary.chmod(0o4751)
    shutil.copy(execution.stacks, tmp_path / "-profile")
    shutil.copy(execution.program, tmp_path / "-o,ut put").chmod(0o500)
    result = bm("optimize", "@a, b/app", "./-profile", "-o", "-o,ut put", "--bolt", shutil.which("llvm-bolt-22"),
                cwd=tmp_path)
    assert (tmp_path / "-o,ut put").read_bytes() == optimized_program.read_bytes()
    assert (tmp_path / "-o,ut put").stat().st_mode & 0o7777 == 0o751 and "set-user-ID" in result.stderr
    assert len(list(tmp_path.iterdir())) == 3


def test_user_options_replace_defaults_and_change_build_id(bm, execution, optimized_program, output):
    result = bm("optimize", execution.program, execution.stacks, "-o", output, "-v", "--",
                "--reorder-blocks", "none", "-update-debug-sections=0")
    assert "ext-tsp" not in result.stderr and "-split-functions" in result.stderr and "BOLT-INFO" in result.stderr
    assert "reordered the blocks of 0" in result.stderr and ".debug_info" not in read_section_names(output)
    assert read_build_id(output) != read_build_id(optimized_program)


def test_debug_link_of_input_is_disabled(bm, require_tool, execution, output, tmp_path):
    require_tool("llvm-bolt-22")
    debug_file, binary = output.with_suffix(".debug"), tmp_path / "app"
    run_command("objcopy", "--only-keep-debug", execution.program, debug_file)
    run_command("objcopy", "--strip-debug", "--keep-file-symbols", f"--add-gnu-debuglink={debug_file}",
                execution.program, binary)
    assert "cannot update the separate debug file" in bm("optimize", binary, execution.stacks, "-o", output).stderr
    assert ".gnu_debuglink" not in read_section_names(output)
    assert run_command(output) == run_command(binary)


@pytest.mark.parametrize("edit, message", [
    (["--strip-all"], "pass the unstripped binary"),
    (["--remove-relocations=.text"], "link it with -Wl,--emit-relocs"),
    (["--compress-debug-sections"], "objcopy --decompress-debug-sections"),
    (["--rename-section=.comment=.go.buildinfo"], "a Go program"),
    (["--rename-section=.comment=__ksymtab"], "a Linux kernel"),
    (["--rename-section=.comment=.note.bolt_info"], "already optimized by BOLT"),
    (["--add-symbol=__asan_init=0"], "AddressSanitizer"),
    ((16, 1), "not an executable or a shared object"),  # e_type = ET_REL
    ((18, 243), "the architecture is not"),  # e_machine = EM_RISCV
])
def test_invalid_binary_is_rejected_before_inputs_are_read(bm, execution, output, tmp_path, edit, message):
    binary = shutil.copy(execution.program, tmp_path / "app")
    if isinstance(edit, list):
        run_command("objcopy", *edit, binary)
    else:
        image = bytearray(binary.read_bytes())
        struct.pack_into("<H", image, *edit)
        binary.write_bytes(image)
    result = bm("optimize", binary, tmp_path / "missing", "-o", output, status=1)
    assert f"{binary}: " in result.stderr and message in result.stderr and not output.exists()


def test_static_binary_without_eh_frame_hdr_is_rejected(bm, compile_program, output):
    binary = compile_program("stepper.c", "-static", "-Wl,-q")
    assert "-Wl,--eh-frame-hdr" in bm("optimize", binary, "missing", "-o", output, status=1).stderr


@pytest.mark.parametrize("arguments, message", [
    ([], "no BINARY given"), (["app"], "no INPUT given"), (["app", "in"], "use -o"),
    (["app", "in", "-o", "out", "--", "--data=x"], "--data=x would change"),
    (["app", "in", "-o", "out", "--", "-lite", "-o", "x"], "-o would change"),
])
def test_invalid_arguments_are_usage_errors(bm, arguments, message):
    assert message in bm("optimize", *arguments, status=2).stderr


def test_output_replaces_no_input(bm, execution, optimized_program, write_fake_bolt, tmp_path):
    link = tmp_path / "link"
    link.symlink_to(execution.program)
    for path, message in [(link, "would replace BINARY"), (execution.stacks, "may replace only a binary"),
                          (optimized_program, "--replace-profiled"), (tmp_path, "must be a regular file"),
                          (tmp_path / "missing/app", "cannot write")]:
        assert message in bm("optimize", execution.program, execution.stacks, "-b", optimized_program, "-o", path,
                             "--bolt", write_fake_bolt(), status=1).stderr


def test_sampled_output_is_replaced_only_if_permitted(bm, execution, optimized_program, write_fake_bolt,
                                                      write_perf_data, output):
    shutil.copy(optimized_program, output)
    build_id = bytes.fromhex(read_build_id(output))
    recording = write_perf_data([EVENT.encode_mmap(PID, 1, 0x1000, 0x1000, 0x1000, "/srv/old", build_id=build_id),
                                 EVENT.encode_sample(PID, 2, 0x1000, [])], [EVENT])
    arguments = ["optimize", execution.program, execution.stacks, recording, "-o", output, "--bolt", write_fake_bolt()]
    assert "--replace-profiled" in bm(*arguments, status=1).stderr
    assert "exited with status 3" in bm(*arguments, "--replace-profiled", status=1).stderr
    assert "--replace-profiled" not in bm(*arguments, "-b", optimized_program, status=1).stderr


@pytest.mark.parametrize("versions, expected", [
    ({"llvm-bolt-9": 9, "llvm-bolt-19": 19, "llvm-bolt-22": 22, "llvm-bolt-heatmap-30": 30}, "llvm-bolt-22 exited"),
    ({"llvm-bolt": 19, "llvm-bolt-22": 22}, "llvm-bolt exited"),
    ({"llvm-bolt": 16, "llvm-bolt-22": 22}, "llvm-bolt-22 exited"),
    ({"llvm-bolt": 15}, "BOLT 15 is unsupported; install"),
    ({"llvm-bolt": "unknown"}, "printed no LLVM version"),
    ({}, "is in PATH; install BOLT"),
])
def test_bolt_is_selected_from_path(bm, execution, write_fake_bolt, output, tmp_path, versions, expected):
    for name, version in versions.items():
        write_fake_bolt(version=version, name=name)
    result = bm("optimize", execution.program, execution.stacks, "-o", output, status=1,
                env=os.environ | {"PATH": str(tmp_path / "bin")})
    assert expected in result.stderr


def test_missing_bolt_option_value_is_reported(bm, execution, output, tmp_path):
    result = bm("optimize", execution.program, "missing", "-o", output, "--bolt", tmp_path / "absent", status=1)
    assert "absent: cannot execute: No such file or directory; install BOLT" in result.stderr


@pytest.mark.parametrize("script, pattern", [
    (r"printf 'BOLT-ERROR: \033[2Jbad' >&2; exit 4", r"exited with status 4\n  BOLT-ERROR: \\x1b\[2Jbad\n"),
    ("seq 100; kill -KILL $$", r"signal 9 .*\n  1\n(.*\n){4}  \[90 more lines.*\n  96\n(.*\n){3}  100\n"),
    ("cat {optimized} >/proc/self/fd/5", "applied the profile to no function"),
    (f"cat {{optimized}} >/proc/self/fd/5; echo '{PROFILED_LINE}\n{STALE_LINES.format(60)}'", "discarded 60.0%"),
    (f"echo '{PROFILED_LINE}'", "wrote no optimized binary"),
    (f"cat /proc/self/fd/3 >/proc/self/fd/5; echo '{PROFILED_LINE}'", "wrote no optimized binary"),
])
def test_bolt_failure_keeps_previous_output(bm, execution, optimized_program, write_fake_bolt, output, script, pattern):
    shutil.copy(optimized_program, output)
    inode = output.stat().st_ino
    bolt = write_fake_bolt(script.format(optimized=shlex.quote(str(optimized_program))))
    result = bm("optimize", execution.program, execution.stacks, "-o", output, "--bolt", bolt, status=1)
    assert re.search(pattern, result.stderr), result.stderr
    assert list(output.parent.iterdir()) == [output] and output.stat().st_ino == inode
    assert output.read_bytes() == optimized_program.read_bytes()


def test_partly_stale_profile_is_a_warning(bm, execution, optimized_program, write_fake_bolt, output):
    bolt = write_fake_bolt(f"cat {shlex.quote(str(optimized_program))} >/proc/self/fd/5\n"
                           f"echo '{PROFILED_LINE}\n{STALE_LINES.format(20)}'")
    result = bm("optimize", execution.program, execution.stacks, "-o", output, "--bolt", bolt)
    assert re.search("warning: .* discarded 20.0%", result.stderr) and "to 3 of 9 functions" in result.stderr
    # The new build ID does not depend on the old one, so assigning it again changes nothing.
    assert output.read_bytes() == optimized_program.read_bytes()


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_signal_leaves_no_file_or_process(bm, execution, write_fake_bolt, output, tmp_path, signal_number):
    pid_file = tmp_path / "pids"
    # After SIGKILL, the kernel kills only the direct child.
    descendant = "" if signal_number == signal.SIGKILL else "sleep 300 &"
    bolt = write_fake_bolt(f"trap '' INT TERM HUP; echo partial >/proc/self/fd/5; {descendant}\n"
                           f"echo $$ $! >{shlex.quote(str(pid_file))}; exec sleep 300")
    with subprocess.Popen(["env", "--default-signal", bm.path, "optimize", execution.program, execution.stacks,
                           "-o", output, "--bolt", bolt]) as process, kill_on_timeout(process):
        pids = wait_until(lambda: pid_file.exists() and pid_file.read_text().split())
        process.send_signal(signal_number)
        assert process.wait() == -signal_number
    wait_until(lambda: not any(map(is_running, pids)))
    assert not list(output.parent.iterdir())
