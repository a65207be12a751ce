"""The files that `cmake --install` and the Debian package install."""

import os
import pty
import re
import select
import subprocess

import pytest

from support import export_readers
from support.service import COMMAND_TIMEOUT, kill_on_timeout
from support.single_step import run_command

pytestmark = pytest.mark.plain


@pytest.fixture(scope="module")
def build_directory(bm):
    directory = bm.path.parent
    if bm.is_sanitized:
        pytest.skip("sanitized builds are not installed")
    if not (directory / "packaging/branchmill.1.gz").exists():
        pytest.skip("$BRANCHMILL is not in a build directory with packaging/branchmill.1.gz")
    return directory


@pytest.fixture(scope="module")
def prefix(build_directory, require_tool, tmp_path_factory):
    directory = tmp_path_factory.mktemp("prefix")
    run_command(require_tool("cmake"), "--install", build_directory, "--prefix", directory)
    return directory


@pytest.fixture
def environment(prefix):
    return os.environ | {"PATH": f"{prefix}/bin:{os.environ['PATH']}", "TERM": "dumb"}


def list_commands(bm):
    commands = re.findall(r"^  (?!branchmill)(\w+)", bm("--help").stdout, re.M)
    assert {"record", "convert", "serve"} <= set(commands)
    return commands


def test_version_is_printed_and_help_has_examples(bm):
    assert re.fullmatch(r"branchmill \d+\.\d+\.\d+\n", bm("--version").stdout)
    for command in set(list_commands(bm)) - {"doctor"}:
        assert re.search(rf"^Examples?:\n  branchmill {command} ", bm(command, "--help").stdout, re.M), command


def test_man_page_lists_options_and_formats(bm, prefix, require_tool):
    result = subprocess.run([require_tool("man"), "--warnings", "-l", prefix / "share/man/man1/branchmill.1.gz"],
                            text=True, capture_output=True, check=True, timeout=COMMAND_TIMEOUT,
                            env=os.environ | {"MANWIDTH": "200", "LC_ALL": "C"})
    assert not result.stderr
    for command in list_commands(bm):
        section = result.stdout.split(f"\nBRANCHMILL {command.upper()}\n")[1].split("\nBRANCHMILL ")[0]
        options = set(re.findall(r"^ +(?:-., )?(--[\w-]+)", bm(command, "--help").stdout, re.M)) - {"--help", "--usage"}
        assert all(option in section for option in options), command
    assert re.search(r"^ +bolt-fdata\n +BOLT's own", result.stdout, re.M)


@pytest.mark.parametrize("line, expected", [
    ("rec", ["record"]), ("convert --pro", ["--profiled-name"]),
    ("convert -f bolt-", ["bolt-fdata", "bolt-yaml", "bolt-preagg"]),
    ("convert --format = he", ["heatmap"]), ("record --source w", ["walk"]), ("record -- ls --r", []), ("report x", []),
])
def test_bash_completes_commands_options_and_values(prefix, environment, line, expected):
    script = f"""source {prefix}/share/bash-completion/completions/branchmill
        COMP_WORDS=(branchmill {line}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
        _branchmill branchmill "${{COMP_WORDS[-1]}}" "${{COMP_WORDS[-2]}}"; echo "${{COMPREPLY[*]}}" """
    assert run_command("bash", "-c", script, env=environment).split() == expected


def test_zsh_completes_commands_options_and_paths(prefix, environment, require_tool, tmp_path):
    (tmp_path / "one.data").touch()
    master_fd, slave_fd = pty.openpty()
    with subprocess.Popen([require_tool("zsh"), "-fi"], stdin=slave_fd, stdout=slave_fd, stderr=slave_fd,
                          cwd=tmp_path, env=environment, start_new_session=True) as shell, kill_on_timeout(shell):
        os.write(master_fd, f"fpath=({prefix}/share/zsh/site-functions $fpath); autoload compinit; compinit -uD; "
                 "save_buffer() { print -r -- $BUFFER >line; exit }; zle -N save_buffer; bindkey ^K save_buffer\n"
                 "branchmill conv\t--profiled-n\tx -f bolt-f\t--format=heat\ton\t\x0b".encode())
        while shell.poll() is None:
            if select.select([master_fd], [], [], 0.05)[0]:
                os.read(master_fd, 4096)
    os.close(master_fd)
    os.close(slave_fd)
    assert (tmp_path / "line").read_text().split() == ["branchmill", "convert", "--profiled-name", "x", "-f",
                                                       "bolt-fdata", "--format=heatmap", "one.data"]


def test_compatibility_symlinks_run_their_commands(prefix, stepped_execution):
    fdata = run_command(prefix / "libexec/branchmill/perf2bolt", stepped_execution.program,
                        "-p", stepped_execution.stacks, "-o", "-")
    assert len(fdata.splitlines()) > 5
    assert "--gcov_version" in run_command(prefix / "libexec/branchmill/create_gcov", "--help")


def test_packaged_binary_records_and_exports(build_directory, require_tool, target_program, tmp_path):
    require_tool("dpkg-shlibdeps")
    run_command(require_tool("cpack"), "--config", build_directory / "CPackConfig.cmake", "-B", tmp_path,
                cwd=tmp_path)
    (package,) = tmp_path.glob("*.deb")
    dependencies = set(re.findall(r"(?:^|, )([\w.+-]+)", run_command("dpkg-deb", "-f", package, "Depends")))
    assert {"libbpf1", "libdw1", "libcurl4", "libmicrohttpd12"} <= dependencies
    run_command("dpkg-query", "-W", *dependencies)
    run_command("dpkg-deb", "-x", package, tmp_path / "root")
    installed_program = tmp_path / "root/usr/bin/branchmill"
    run_command(installed_program, "record", "-o", "app.bmprof", "--", target_program, "spin", cwd=tmp_path)
    run_command(installed_program, "convert", "app.bmprof", "-b", target_program, "-f", "propeller", "-o", "app.pb",
                cwd=tmp_path)
    assert export_readers.read_propeller((tmp_path / "app.pb").read_bytes()).total() > 100
