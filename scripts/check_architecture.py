"""Checks the source tree against the directory table in docs/architecture.md, and prints each violation."""

import graphlib
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

PRODUCT_DIRECTORIES = ["aggregator", "bpf", "cli", "collector", "common", "exporter", "server"]
MODULES_MAX = 20
# The only headers that a subdirectory may include from its parent.
SHARED_PARENT_HEADERS = {"collector/options.h", "cli/cli.h"}
FORKING_SOURCES = {"child_process.c", "subprocess.c"}
TABLE_ROW = re.compile(r"^\| `([a-z_0-9/]+)/` \|[^|]*\|([^|]*)\|$", re.M)
INCLUDE = re.compile(r'^\s*#\s*include\s*"([^"]+)"', re.M)
TAG_DEFINITION = re.compile(r"\b(?:struct|union|enum) (?:\[\[[^]]*\]\] )?(\w+)(?: : \w+)? \{")
EXIT_CALL = re.compile(r"(?<![\w.>])(exit|_exit|_Exit|quick_exit|abort|v?errx?|error|argp_\w+)\(")

Sources = dict[Path, str]


def read_allowed_includes() -> dict[str, list[str]]:
    """Maps each directory to the patterns of those that it may include."""
    rows = TABLE_ROW.findall(Path("docs/architecture.md").read_text())
    return {directory: re.findall(r"`([a-z_0-9/*]+?)/?`", cell) for directory, cell in rows}


def is_include_allowed(directory: str, header: str, patterns: list[str]) -> bool:
    target = str(Path(header).parent)
    is_shared = target in ("common", "common/profile", "proto") and not directory.startswith(("bpf", "common"))
    is_parent = header in SHARED_PARENT_HEADERS and directory.startswith(target + "/")
    is_listed = any(re.fullmatch(pattern.replace("/*", "(/.*)?"), target) for pattern in patterns)
    return target == directory or is_shared or is_parent or is_listed


def check_includes(sources: Sources) -> Iterator[str]:
    allowed = read_allowed_includes()
    for path, text in sources.items():
        directory = str(path.parent)
        if directory not in allowed:
            yield f"{path}: {directory}/ is not in the table"
            continue
        for header in INCLUDE.findall(text):
            if not is_include_allowed(directory, header, allowed[directory]):
                yield f"{path}: must not include {header}"


def check_cycles(sources: Sources) -> Iterator[str]:
    """A module is a .c file with its header."""
    modules: dict[Path, set[Path]] = defaultdict(set)
    directories: dict[Path, set[Path]] = defaultdict(set)
    for path, text in sources.items():
        for header in INCLUDE.findall(text):
            modules[path.with_suffix("")].add(Path(header).with_suffix(""))
            if header not in SHARED_PARENT_HEADERS:
                directories[path.parent].add(Path(header).parent)
    for graph in modules, directories:
        try:
            graphlib.TopologicalSorter({node: edges - {node} for node, edges in graph.items()}).prepare()
        except graphlib.CycleError as error:
            yield "include cycle: " + " <- ".join(map(str, error.args[1]))


def check_module_counts(sources: Sources) -> Iterator[str]:
    stems: dict[Path, set[str]] = defaultdict(set)
    for path in [*sources, *(path for pattern in ("*.[ch]", "*.py") for path in Path("tests").rglob(pattern))]:
        stems[path.parent].add(path.stem)
    for directory, names in stems.items():
        if len(names) > MODULES_MAX:
            yield f"{directory}/: {len(names)} modules; the limit is {MODULES_MAX}"


def check_tags(sources: Sources) -> Iterator[str]:
    definitions: dict[str, Path] = {}
    for path, text in sources.items():
        for tag in TAG_DEFINITION.findall(text):
            if definitions.setdefault(tag, path) != path:
                yield f"{path}: tag {tag} is also defined in {definitions[tag]}"


def check_exit_calls(sources: Sources) -> Iterator[str]:
    """Only cli/ exits, apart from a forked child whose exec has failed."""
    for path, text in sources.items():
        for function in EXIT_CALL.findall(text):
            if path.parts[0] != "cli" and not (path.name in FORKING_SOURCES and function == "_exit"):
                yield f"{path}: only cli/ may call {function}()"


def main() -> int:
    sources = {path: path.read_text() for top in PRODUCT_DIRECTORIES for path in sorted(Path(top).rglob("*.[ch]"))}
    checks = check_includes, check_cycles, check_module_counts, check_tags, check_exit_calls
    violations = [violation for check in checks for violation in check(sources)]
    for violation in violations:
        print(violation, file=sys.stderr)
    return bool(violations)


if __name__ == "__main__":
    sys.exit(main())
