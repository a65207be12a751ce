"""Compiles the small ELF files that seed the fuzz targets for binaries."""

import shutil
import subprocess
import tempfile
from pathlib import Path

# Has inlined calls, a discontiguous function, landing pads, PLT calls and an IFUNC.
SOURCE = """
int get(int), put(int);
void release(int *);
[[gnu::cold]] void fail(void);
static int add(int n) { return n > 3 ? get(n) + 1 : put(n); }
int run(int n) {
    [[gnu::cleanup(release)]] int sum = 0;
    while (n--) {
        if (sum < 0)
            fail();
        sum += add(n);
    }
    return sum;
}
#ifdef IFUNC
static void *resolve(void) { return add; }
[[gnu::ifunc("resolve")]] static int dispatch(int);
int call(int n) { return dispatch(n); }
#else
int call(int n) { return add(n) + 2; }
#endif
"""
# A Go table with two functions, the second of which has an inlined call. A real Go binary is too large for a seed.
GO_TABLE_SOURCE = """
    .text
text: .fill 16, 1, 0x90
    .section SECTION, "a"
    .balign 8
header: .long 0xfffffff1, 0x08010000
    .quad 2, 1, 0, names - header, units - header, files - header, tables - header, index - header
names: .asciz "main.f", "main.g", "main.inlined"
units: .long 0
files: .asciz "main.go"
tables: .byte 0
zero: .byte 2, 8, 0
lines: .byte 22, 4, 3, 4, 0
inlined: .byte 0, 4, 2, 4, 0
    .balign 4
index: .long 0, first - index, 8, second - index, 16
first: .long 0, 0, 0, 0, zero - tables, zero - tables, lines - tables, 0, 0, 9, 23
second: .long 8, 7, 0, 0, zero - tables, zero - tables, lines - tables, 3, 0, 9, 4 << 24
    .long 0, 0, inlined - tables, -1, -1, -1, 0
trees: .long 0, 14, 1, 7
    .section .go.buildinfo, "aw"
    .balign 8
    .quad header, names
    .fill 20, 8, 0
    .quad text
    .fill 17, 8, 0
    .quad trees
"""
CLANG = "clang-22"
# Without page alignment, each seed is smaller than the fuzzer's -max_len of 8 KiB.
LINK_OPTIONS = ["-shared", "-nostdlib", "-Wl,-z,noseparate-code,-z,norelro,-z,max-page-size=4096"]


def compile_library(directory: Path, compiler: str, *options: str) -> bytes:
    """Compiles SOURCE to directory/a.so, and returns its contents."""
    (directory / "a.c").write_text(SOURCE)
    command = [compiler, "-std=gnu2x", "-O2", "-fPIC", "-ffunction-sections", f"-ffile-prefix-map={directory}=."]
    subprocess.run([*command, *options, *LINK_OPTIONS, "a.c", "-o", "a.so"], cwd=directory, check=True)
    return (directory / "a.so").read_bytes()


def compile_with_package(directory: Path, compiler: str, version: int, packager: str) -> bytes:
    """Returns a library with split DWARF of the given version, followed by its .dwp package."""
    library = compile_library(directory, compiler, f"-gdwarf-{version}", "-gsplit-dwarf")
    subprocess.run([packager, "-e", "a.so", "-o", "a.so.dwp"], cwd=directory, check=True)
    return library + (directory / "a.so.dwp").read_bytes()


def compile_line_table(directory: Path, compiler: str, version: int) -> bytes:
    """Returns the .debug_line section of a library with DWARF of the given version."""
    compile_library(directory, compiler, f"-gdwarf-{version}")
    subprocess.run(["objcopy", "--dump-section", ".debug_line=lines", "a.so"], cwd=directory, check=True)
    return (directory / "lines").read_bytes()


def compile_probes(directory: Path, *options: str) -> bytes:
    """Returns the size of a library's .pseudo_probe_desc section, that section, and its .pseudo_probe section."""
    compile_library(directory, CLANG, "-fpseudo-probe-for-profiling", *options)
    subprocess.run(["objcopy", "--dump-section", ".pseudo_probe_desc=descriptors", "--dump-section",
                    ".pseudo_probe=probes", "a.so"], cwd=directory, check=True)
    descriptors = (directory / "descriptors").read_bytes()
    return len(descriptors).to_bytes(2, "little") + descriptors + (directory / "probes").read_bytes()


def compile_two_builds(directory: Path, compiler: str, *options: str) -> bytes:
    """Returns a library followed by a build of it without inlining."""
    return b"".join(compile_library(directory, compiler, *options, option) for option in ("-finline", "-fno-inline"))


def assemble_go_table(directory: Path, section: str) -> bytes:
    """Returns a stripped library that has GO_TABLE_SOURCE in `section`."""
    (directory / "a.s").write_text(GO_TABLE_SOURCE.replace("SECTION", section))
    subprocess.run(["cc", "-s", *LINK_OPTIONS, "-Wl,-z,noexecstack", "a.s", "-o", "a.so"], cwd=directory, check=True)
    return (directory / "a.so").read_bytes()


def generate_binary_seeds() -> dict[str, list[bytes]]:
    """Returns the seeds by target name. Those that need llvm-dwp or lld are omitted if it is not installed."""
    variants = [(compiler, version) for compiler in ("cc", CLANG) for version in (4, 5)]
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        seeds = {
            "dwarf": [*(compile_library(directory, compiler, f"-gdwarf-{version}") for compiler, version in variants),
                      compile_library(directory, "cc", "-g", "-gdwarf64"),
                      compile_library(directory, "cc", "-g", "-gz=zlib")],
            "dwp": [compile_with_package(directory, "cc", 4, "dwp")],
            "line_table": [compile_line_table(directory, *variant) for variant in variants],
            "pseudo_probes": [compile_probes(directory, "-g", "-mllvm", "-enable-fs-discriminator"),
                              compile_probes(directory, "-g", "-fno-inline")],
            "eh_frame": [compile_library(directory, compiler, "-fexceptions", "-s") for compiler in ("cc", CLANG)],
            "unwind_table": [compile_library(directory, "cc", "-s", option)
                             for option in ("-fomit-frame-pointer", "-fno-omit-frame-pointer")],
            "plt": [compile_library(directory, "cc", "-DIFUNC", option) for option in ("-s", "-Wl,-z,ibtplt,-z,now")],
            "go_table": [assemble_go_table(directory, section) for section in (".gopclntab", ".rodata")],
            "mapping": [compile_two_builds(directory, "cc"),
                        compile_two_builds(directory, CLANG, "-fexceptions", "-s")],
        }
        if shutil.which("llvm-dwp-22"):
            seeds["dwp"].append(compile_with_package(directory, CLANG, 5, "llvm-dwp-22"))
        if shutil.which("ld.lld-22"):
            seeds["plt"] += [compile_library(directory, CLANG, "-DIFUNC", "--ld-path=ld.lld-22", *options) for options
                             in (["--target=aarch64-linux-gnu"], ["--target=x86_64-linux-gnu", "-Wl,-z,retpolineplt"])]
            seeds["mapping"].append(compile_two_builds(directory, CLANG, "--ld-path=ld.lld-22",
                                                       "--target=aarch64-linux-gnu"))
    return seeds
