"""Fixtures of the end-to-end tests. $BRANCHMILL is the path of the program under test."""

import functools
import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from support import elf_builder, export_readers, perf_data_builder, single_step
from support.paths import PROGRAMS, RECORDINGS, ROOT
from support.service import COMMAND_TIMEOUT, Service
from support.webdriver import Browser

MEMORY_LIMIT = 1 << 30
SANITIZER_STATUS = 99
SANITIZER_MARKERS = ("Sanitizer:", "runtime error:")


def pytest_configure():
    # Prevent requests to external debuginfod servers.
    os.environ.pop("DEBUGINFOD_URLS", None)
    # The default sanitizer exit status, 1, is indistinguishable from an ordinary failure.
    for name in ("ASAN_OPTIONS", "UBSAN_OPTIONS", "TSAN_OPTIONS"):
        os.environ[name] = f"{os.environ.get(name, '')}:exitcode={SANITIZER_STATUS}"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "run_with_memory_limit" in item.fixturenames:
            item.add_marker("plain")


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    """With BRANCHMILL_STRICT_SKIPS=1, a skip fails unless its reason matches a line of allowed_skips.txt."""
    report = (yield).get_result()
    if report.skipped and os.environ.get("BRANCHMILL_STRICT_SKIPS") == "1":
        reason = report.longrepr[2]
        lines = (ROOT / "tests/e2e/allowed_skips.txt").read_text().splitlines()
        if not any(line in reason for line in lines if line and not line.startswith("#")):
            report.outcome, report.longrepr = "failed", f"unexpected skip: {reason}"


class Branchmill:
    """Runs the program under test."""

    def __init__(self, path, scratch_directory=None):
        self.path, self.scratch_directory = path, scratch_directory

    def copy_input(self, path, count):
        """Returns the paths of `count` new copies of `path`, because branchmill deduplicates repeated inputs."""
        directory = Path(tempfile.mkdtemp(dir=self.scratch_directory))
        return [shutil.copyfile(path, directory / f"{index}-{path.name}") for index in range(count)]

    @functools.cached_property
    def is_sanitized(self):
        return bool(re.search(rb"__asan_report_load|__tsan_func_entry", self.path.read_bytes()))

    def __call__(self, *args, status=0, text=True, timeout=COMMAND_TIMEOUT, prefix=(), **options):
        """Runs branchmill, asserts its exit status (status=None accepts any) and returns the CompletedProcess.

        stderr is always decoded, stdout only if text=True. `input` must be bytes. `prefix` is a wrapper command.
        `options` are passed to subprocess.run.
        """
        if args and args[0] in ("record", "doctor") and "--help" not in args:
            self.require_native()
        options.setdefault("stdout", subprocess.PIPE)
        if "input" not in options:
            options.setdefault("stdin", subprocess.DEVNULL)
        command = [str(argument) for argument in (*prefix, self.path, *args)]
        result = subprocess.run(command, stderr=subprocess.PIPE, timeout=timeout, check=False, **options)
        result.stderr = result.stderr.decode(errors="backslashreplace")
        if text and result.stdout is not None:
            result.stdout = result.stdout.decode()
        self.check_result(result, status)
        return result

    @staticmethod
    def require_native():
        if os.environ.get("BRANCHMILL_EMULATED"):
            pytest.skip("the program under test is emulated, so it cannot record")

    @staticmethod
    def check_result(result, status=0):
        """Asserts that `result` has exit status `status` and no sanitizer report. result.stderr must be a str."""
        failure_message = f"{' '.join(map(str, result.args))} exited with {result.returncode}:\n{result.stderr}"
        assert result.returncode != SANITIZER_STATUS, failure_message
        assert not any(marker in result.stderr for marker in SANITIZER_MARKERS), failure_message
        assert status is None or result.returncode == status, failure_message

    def get_report(self, *inputs, **options):
        """Returns the parsed output of `report --json`, and asserts that samples == counted + dropped."""
        report = json.loads(self("report", "--json", *inputs, **options).stdout)
        assert report["samples"] == report["counted"] + sum(report["dropped"].values()), report
        return report

    def export_profile(self, format_name, *args, **options):
        """Returns the stdout of `convert -f FORMAT_NAME -o -` as bytes."""
        return self("convert", "-f", format_name, "-o", "-", *args, text=False, **options).stdout

    def get_edges(self, binary, *args, **options):
        """Returns the taken-branch counts of `binary` from `convert -f propeller --plain`."""
        profile = self.export_profile("propeller", "--plain", "-b", binary, *args, **options)
        return export_readers.read_propeller(profile)


@pytest.fixture(scope="session")
def bm(tmp_path_factory):
    path = Path(os.environ.get("BRANCHMILL", ROOT / "build/branchmill")).resolve()
    if not os.access(path, os.X_OK):
        pytest.fail(f"{path} is not built; set BRANCHMILL to the program to test")
    return Branchmill(path, tmp_path_factory.mktemp("copies"))


@pytest.fixture(scope="session")
def run_with_memory_limit(bm, require_tool):
    """Like bm, with RLIMIT_AS set to MEMORY_LIMIT. No limit applies under a sanitizer or an emulator."""
    needs_unlimited_memory = os.environ.get("BRANCHMILL_EMULATED") or bm.is_sanitized
    prefix = [] if needs_unlimited_memory else [require_tool("prlimit"), f"--as={MEMORY_LIMIT}"]
    return functools.partial(bm, timeout=60, prefix=prefix)


@pytest.fixture(scope="session")
def require_tool():
    """require_tool(name) returns the path of the executable `name`, or skips the test if it is not installed."""
    def find_program(name):
        return shutil.which(name) or pytest.skip(f"{name} is not installed")
    return find_program


@pytest.fixture(scope="session")
def recordings():
    """The directory of public recordings. Skips the test if it is missing."""
    if not (RECORDINGS / "totals.tsv").is_file():
        pytest.skip(f"no recordings in {RECORDINGS}; set BRANCHMILL_RECORDINGS")
    return RECORDINGS


@pytest.fixture(scope="session")
def reference_binaries():
    """The directory of binaries that match the autofdo recordings. Skips the test if it is not configured."""
    directory = os.environ.get("BRANCHMILL_REFERENCE_BINARIES")
    if not directory:
        pytest.skip("BRANCHMILL_REFERENCE_BINARIES does not name the binaries of google/autofdo's testdata")
    return Path(directory)


@pytest.fixture(scope="session")
def compile_program(require_tool, tmp_path_factory):
    """compile_program(source, *flags, name=None) compiles programs/SOURCE and returns the output path."""
    def compile_source(source, *flags, name=None):
        output = tmp_path_factory.mktemp("program") / (name or Path(source).stem)
        command = [require_tool("cc"), "-O2", "-g", "-D_GNU_SOURCE", "-Wl,--build-id", PROGRAMS / source]
        subprocess.run([*command, "-o", output, *flags], check=True, timeout=COMMAND_TIMEOUT)
        return output
    return compile_source


@pytest.fixture(scope="session")
def stepper(compile_program):
    return compile_program("stepper.c")


@pytest.fixture(scope="session")
def stepped_execution(compile_program, stepper):
    """The Execution of a single-stepped PIE. Its `library` attribute is the path of the PIE's shared object."""
    library = compile_program("stepped.c", "-DLIBRARY", "-shared", "-fPIC", "-Wl,-q", name="libstepped.so")
    program = compile_program("stepped.c", "-fPIE", "-pie", "-Wl,-q,-z,now", library)
    execution = single_step.trace_program(stepper, program)
    execution.library = library
    return execution


@pytest.fixture
def run_perf2bolt(require_tool, tmp_path):
    """run_perf2bolt(version, binary, profile, *flags) writes tmp_path/llvm.fdata and returns its sorted lines."""
    def convert_profile(version, binary, profile, *flags):
        # BOLT selects its mode from argv[0], and older versions do not recognize Debian's version suffix.
        program = require_tool(f"/usr/lib/llvm-{version}/bin/perf2bolt")
        require_tool("perf")
        single_step.run_command(program, binary, "-p", profile, "-o", tmp_path / "llvm.fdata", *flags)
        return sorted((tmp_path / "llvm.fdata").read_text().splitlines())
    return convert_profile


@pytest.fixture
def app(tmp_path):
    """A position-independent binary with the default text segment."""
    return elf_builder.write_binary(tmp_path / "app")


@pytest.fixture
def lib(tmp_path):
    """A second binary with the same layout as `app` and a different build ID."""
    return elf_builder.write_binary(tmp_path / "libfoo.so")


@pytest.fixture
def write_perf_data(tmp_path):
    """write_perf_data(records, events, name, build_ids=..., pipe=...) writes tmp_path/NAME and returns its path."""
    def write_recording(records, events=(perf_data_builder.Event(),), name="input.data", **options):
        path = tmp_path / name
        path.write_bytes(perf_data_builder.encode_recording(events, records, **options))
        return path
    return write_recording


@pytest.fixture(scope="session")
def native_execution():
    """Skips the test if branchmill runs under an emulator."""
    Branchmill.require_native()


@pytest.fixture(scope="session")
def sampling_privileges(native_execution):
    """Skips the test without CAP_SYS_ADMIN in the initial user namespace, or without kernel BTF."""
    capabilities = int(re.search(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())[1], 16)
    if not capabilities >> 21 & 1 or Path("/proc/self/uid_map").read_text().split()[2] != "4294967295":
        pytest.skip("the live tests need CAP_SYS_ADMIN outside a user namespace")
    if not Path("/sys/kernel/btf/vmlinux").exists():
        pytest.skip("the kernel has no BTF")


@pytest.fixture(scope="session")
def no_realtime_prefix(sampling_privileges, require_tool):
    """A command prefix that denies real-time priority, so that the walker cannot capture vector registers."""
    return [require_tool("prlimit"), "--rtprio=0",
            require_tool("setpriv"), "--bounding-set=-sys_nice", "--inh-caps=-sys_nice"]


@pytest.fixture(scope="session")
def target_program(sampling_privileges, compile_program):
    return compile_program("collector/live_target.c", "-pthread", "-ldl")


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "out.bmprof"


@pytest.fixture
def service(bm, tmp_path):
    with Service(bm, tmp_path) as instance:
        yield instance


@pytest.fixture(scope="session")
def numeric_program(compile_program):
    return compile_program("collector/numeric.c", "-O3", "-march=native", "-lm")


@pytest.fixture(scope="module")
def seccomp_launcher(compile_program):
    """The path of a program that installs a seccomp filter and then executes its arguments."""
    scope_path = Path("/proc/sys/kernel/yama/ptrace_scope")
    if scope_path.exists() and int(scope_path.read_text()) > 1:
        pytest.skip("kernel.yama.ptrace_scope forbids tracing a child")
    program = compile_program("collector/seccomp_exec.c")
    if subprocess.run([program, "sampling", "true"], check=False, timeout=COMMAND_TIMEOUT).returncode:
        pytest.skip("cannot install a seccomp filter")
    return program


@pytest.fixture(scope="module")
def browser(require_tool, tmp_path_factory):
    instance = Browser(require_tool("chromium"), require_tool("chromedriver"), tmp_path_factory.mktemp("chromium"))
    yield instance
    instance.close()
