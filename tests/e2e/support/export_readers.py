"""Parses exported profiles and `perf script` output into counters."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

EXTERNAL_ADDRESS = 2**64 - 1  # Propeller's address for a branch source or target outside the binary

Edges = Counter[tuple[int, int]]


def parse_message_fields(data: bytes) -> Iterator[tuple[int, int | bytes]]:
    """Yields (field number, value) for each varint or length-delimited field of the protobuf message `data`."""
    offset = 0

    def read_varint() -> int:
        nonlocal offset
        value = shift = 0
        while True:
            byte = data[offset]
            offset += 1
            value |= (byte & 0x7f) << shift
            shift += 7
            if byte < 0x80:
                return value

    while offset < len(data):
        number, wire_type = divmod(read_varint(), 8)
        value = read_varint()
        if wire_type == 0:
            yield number, value
        elif wire_type == 2 and offset + value <= len(data):
            offset += value
            yield number, data[offset - value:offset]
        else:
            raise ValueError(f"invalid protobuf field {number} with wire type {wire_type} before offset {offset}")


def read_propeller(data: bytes) -> Edges:
    """Returns the taken-branch counts of a BranchFrequenciesProto."""
    edges: Edges = Counter()
    for number, body in parse_message_fields(data):
        if number == 1 and isinstance(body, bytes):
            taken = dict(parse_message_fields(body))
            edges[int(taken.get(1, 0)), int(taken.get(2, 0))] += int(taken.get(3, 0))
    return edges


@dataclass
class Preagg:
    branches: Edges = field(default_factory=Counter)
    mispredicted: Edges = field(default_factory=Counter)
    ranges: Edges = field(default_factory=Counter)  # F and f records
    ips: Counter[int] = field(default_factory=Counter)
    record_types: set[str] = field(default_factory=set)


def read_preagg(data: bytes) -> Preagg:
    """Parses BOLT's pre-aggregated format. Raises ValueError for input that BOLT 16 rejects, except E and S lines."""
    if not data.endswith(b"\n"):
        raise ValueError("the pre-aggregated profile does not end with a newline")
    profile = Preagg()
    for line in data.decode().splitlines():
        match line.split(" "):
            case ["B", source, target, count, mispredicted]:
                edge = int(source, 16), int(target, 16)
                profile.branches[edge] += int(count)
                profile.mispredicted[edge] += int(mispredicted)
            case ["F" | "f", start, end, count]:
                profile.ranges[int(start, 16), int(end, 16)] += int(count)
            case ["S", address, count]:
                profile.ips[int(address, 16)] += int(count)
            case ["E", _]:
                pass
            case _:
                raise ValueError(f"invalid pre-aggregated line {line!r}")
        profile.record_types.add(line[0])
    return profile


def read_perf_script(lines: Iterable[str], name: str) -> Iterator[tuple[int | None, int | None]]:
    """Yields the branches of `perf script --show-mmap-events -F pid,brstack` as offsets in the file `name`.

    An address outside that file becomes None. Does not handle fork, exec or overlapping mappings.
    """
    maps: defaultdict[str, list[list[int]]] = defaultdict(list)

    def get_file_offset(pid: str, address: int) -> int | None:
        return next((address - start + offset for start, size, offset in maps[pid] if 0 <= address - start < size),
                    None)

    for line in lines:
        if mmap := re.search(r"PERF_RECORD_MMAP2? (\S+)/\S+: \[(\w+)\((\w+)\) @ (\w+)", line):
            if line.rstrip().endswith("/" + name):
                maps[mmap[1]].append([int(number, 16) for number in mmap.groups()[1:]])
            continue
        pid, *entries = line.split()
        for source, target, *_ in (entry.split("/") for entry in entries if entry.startswith("0x")):
            yield get_file_offset(pid, int(source, 16)), get_file_offset(pid, int(target, 16))


FORMATS = ["propeller", "symbol-order", "bolt-fdata", "bolt-yaml", "bolt-preagg", "gcov", "llvm",
           "llvm-unsymbolized", "autofdo-text", "pprof", "heatmap", "sections-csv"]
