"""Encodes perf.data in file and pipe mode according to the kernel ABI, independently of the reader under test."""

import io
import random
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple

# Bits of sample_type, from bit 0.
(IP, TID, TIME, ADDR, READ, CALLCHAIN, ID, CPU, PERIOD, STREAM_ID, RAW, BRANCH_STACK, REGS_USER, STACK_USER, WEIGHT,
 DATA_SRC, IDENTIFIER, TRANSACTION, REGS_INTR, PHYS_ADDR, AUX, CGROUP, DATA_PAGE_SIZE, CODE_PAGE_SIZE,
 WEIGHT_STRUCT) = (1 << bit for bit in range(25))
# Bits of read_format.
READ_TIME_ENABLED, READ_TIME_RUNNING, READ_ID, READ_GROUP, READ_LOST = (1 << bit for bit in range(5))
# Bits of branch_sample_type.
BRANCH_USER, BRANCH_ANY, BRANCH_ANY_CALL, BRANCH_HW_INDEX, BRANCH_COUNTERS = 1, 1 << 3, 1 << 4, 1 << 17, 1 << 19
# Branch flags.
MISPREDICTED, PREDICTED, WRONG_PATH = 1, 2, 1 << 24
CONDITIONAL, JUMP, CALL, RETURN = (branch_type << 20 for branch_type in (1, 2, 4, 6))
# Markers in a call chain.
CONTEXT_KERNEL, CONTEXT_USER = 2**64 - 128, 2**64 - 512
# Record types.
MMAP, LOST, COMM, EXIT, FORK, SAMPLE, MMAP2, ATTR, BUILD_ID, FINISHED_ROUND = 1, 2, 3, 4, 7, 9, 10, 64, 67, 68
EVENT_UPDATE = 78
# The misc field.
KERNEL, USER, GUEST_USER = 1, 2, 5
MISC_EXEC, MISC_MMAP_BUILD_ID, MISC_BUILD_ID_SIZE = 1 << 13, 1 << 14, 1 << 15

MAGIC = b"PERFILE2"
HEADER_SIZE = 104
DATA_SECTION_OFFSET = 40  # of the data section's offset and size in the file header
FEATURE_BUILD_ID, FEATURE_BRANCH_STACK = 2, 15


class Branch(NamedTuple):
    source: int
    target: int
    flags: int = PREDICTED


def pack_words(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}Q", *values)


def encode_record(kind: int, body: bytes = b"", misc: int = 0) -> bytes:
    return struct.pack("<IHH", kind, misc, 8 + len(body)) + body


ROUND = encode_record(FINISHED_ROUND)


def encode_string(name: str) -> bytes:
    """Returns `name` NUL-terminated and padded to 8 bytes. Surrogate escapes encode non-UTF-8 bytes."""
    raw = name.encode(errors="surrogateescape")
    return raw + bytes(8 - len(raw) % 8)


def pack_branches(branches: Iterable[Sequence[int]]) -> bytes:
    return b"".join(pack_words(*Branch(*branch)) for branch in branches)


@dataclass(frozen=True)
class Event:
    """A perf_event_attr. Its methods encode records with the fields that sample_type selects."""

    sample_type: int = IP | TID | TIME | BRANCH_STACK
    id: int = 1
    branch_sample_type: int = BRANCH_USER | BRANCH_ANY
    read_format: int = 0
    regs_user: int = 0
    regs_intr: int = 0
    sample_id_all: bool = True
    attr_size: int = 128
    type: int = 0
    config: int = 0
    period: int = 100_003

    def encode_attr(self) -> bytes:
        """Returns the encoded perf_event_attr. The default type and config select the cycles event."""
        mmap, comm, task, mmap2, comm_exec = 1 << 8, 1 << 9, 1 << 13, 1 << 23, 1 << 24
        flags = mmap | comm | task | mmap2 | comm_exec | self.sample_id_all << 18
        branch_type = self.branch_sample_type if self.sample_type & BRANCH_STACK else 0
        fields = struct.pack("<II", self.type, self.attr_size) + pack_words(
            self.config, self.period, self.sample_type, self.read_format, flags, 0, 0, 0, branch_type, self.regs_user,
            0, self.regs_intr)
        return fields.ljust(self.attr_size, b"\0")[:self.attr_size]

    def encode_sample(self, pid: int, time: int, ip: int, branches: bytes | Iterable[Sequence[int]] = (), *,
                      tid: int | None = None, mode: int = USER, address: int = 1,
                      call_chain: Sequence[int] | None = None, rng: random.Random | None = None) -> bytes:
        """Returns a SAMPLE record. `branches` is newest first, as tuples or packed bytes.

        `rng` generates the remaining fields; it is required if sample_type has variable-length ones.
        """
        stack = branches if isinstance(branches, bytes) else pack_branches(branches)
        known_fields = self._encode_sample_id(pid, tid, time) | {IP: pack_words(ip), ADDR: pack_words(address)}
        if call_chain is not None:
            known_fields[CALLCHAIN] = pack_words(len(call_chain), *call_chain)
        known_fields[BRANCH_STACK] = self._encode_branch_stack(stack)
        order = (IDENTIFIER, IP, TID, TIME, ADDR, ID, STREAM_ID, CPU, PERIOD, READ, CALLCHAIN, RAW, BRANCH_STACK,
                 REGS_USER, STACK_USER, WEIGHT | WEIGHT_STRUCT, DATA_SRC, TRANSACTION, REGS_INTR, PHYS_ADDR, CGROUP,
                 DATA_PAGE_SIZE, CODE_PAGE_SIZE, AUX)
        fields = (known_fields.get(field) or self._encode_filler(field, rng)
                  for field in order if self.sample_type & field)
        return encode_record(SAMPLE, b"".join(fields), mode)

    def encode_mmap(self, pid: int, time: int, start: int, length: int, offset: int, path: str, *,
                    build_id: bytes = b"", version: int = 2) -> bytes:
        """Returns an MMAP (version=1) or MMAP2 record of an executable mapping."""
        body = struct.pack("<II", pid, pid) + pack_words(start, length, offset)
        if version == 1:
            return self._encode_with_trailer(MMAP, body + encode_string(path), pid, pid, time, USER)
        body += struct.pack("<B3x20s", len(build_id), build_id) if build_id else struct.pack("<IIQQ", 8, 1, 1234, 0)
        read_execute, private = 5, 2
        body += struct.pack("<II", read_execute, private) + encode_string(path)
        return self._encode_with_trailer(MMAP2, body, pid, pid, time, USER | (MISC_MMAP_BUILD_ID if build_id else 0))

    def encode_comm(self, pid: int, time: int, name: str, *, is_exec: bool = False) -> bytes:
        body = struct.pack("<II", pid, pid) + encode_string(name)
        return self._encode_with_trailer(COMM, body, pid, pid, time, MISC_EXEC if is_exec else 0)

    def encode_fork(self, pid: int, time: int, parent: int, *, tid: int | None = None,
                    is_synthesized: bool = False) -> bytes:
        """Returns a FORK record: of a thread if pid == parent, otherwise of a process.

        is_synthesized sets the flag that perf uses for tasks that started before the recording.
        """
        body = struct.pack("<IIIIQ", pid, parent, tid or pid, parent, time)
        return self._encode_with_trailer(FORK, body, parent, parent, time, MISC_EXEC if is_synthesized else 0)

    def encode_exit(self, pid: int, time: int, *, tid: int | None = None) -> bytes:
        return self._encode_with_trailer(EXIT, struct.pack("<IIIIQ", pid, 1, tid or pid, 1, time), pid, tid, time, 0)

    def encode_name_update(self, name: str) -> bytes:
        return encode_record(EVENT_UPDATE, pack_words(2, self.id) + encode_string(name))

    def encode_sideband(self, kind: int, body: bytes, pid: int, time: int, *, cpu: int = 0, misc: int = 0) -> bytes:
        """Returns a kernel record of type `kind` with `body` and the sample_id trailer."""
        return self._encode_with_trailer(kind, body, pid, pid, time, misc, cpu)

    def encode_lost(self, pid: int, time: int, count: int) -> bytes:
        return self._encode_with_trailer(LOST, pack_words(self.id, count), pid, pid, time, 0)

    def _encode_sample_id(self, pid: int, tid: int | None, time: int) -> dict[int, bytes]:
        """Returns the encoded sample_id fields, keyed by sample_type bit, in trailer order."""
        event_id = pack_words(self.id)
        return {TID: struct.pack("<II", pid, tid or pid), TIME: pack_words(time), ID: event_id, STREAM_ID: event_id,
                CPU: bytes(8), IDENTIFIER: event_id}

    def _encode_with_trailer(self, kind: int, body: bytes, pid: int, tid: int | None, time: int, misc: int,
                             cpu: int = 0) -> bytes:
        if self.sample_id_all:
            sample_id = self._encode_sample_id(pid, tid, time) | {CPU: pack_words(cpu)}
            body += b"".join(data for field, data in sample_id.items() if self.sample_type & field)
        return encode_record(kind, body, misc)

    def _encode_branch_stack(self, stack: bytes) -> bytes:
        count = len(stack) // 24
        index = pack_words(7) if self.branch_sample_type & BRANCH_HW_INDEX else b""
        counters = bytes(8 * count) if self.branch_sample_type & BRANCH_COUNTERS else b""
        return pack_words(count) + index + stack + counters

    def _encode_filler(self, field: int, rng: random.Random | None) -> bytes:
        """Returns a well-formed encoding of `field` with arbitrary contents."""
        if rng is None:
            return pack_words(1)
        count = rng.randrange(4)
        if field == READ:
            times = (self.read_format & (READ_TIME_ENABLED | READ_TIME_RUNNING)).bit_count()
            value = 1 + (self.read_format & (READ_ID | READ_LOST)).bit_count()
            if self.read_format & READ_GROUP:
                return pack_words(count + 1) + rng.randbytes(8 * (times + (count + 1) * value))
            return rng.randbytes(8 * (times + value))
        if field == CALLCHAIN:
            return pack_words(count) + rng.randbytes(8 * count)
        if field == RAW:
            return struct.pack("<I", 8 * count + 4) + rng.randbytes(8 * count + 4)
        if field in (REGS_USER, REGS_INTR):
            mask = self.regs_user if field == REGS_USER else self.regs_intr
            return pack_words(2) + rng.randbytes(8 * mask.bit_count()) if count else pack_words(0)
        if field == STACK_USER:
            return pack_words(8 * count) + rng.randbytes(8 * count) + pack_words(8) if count else pack_words(0)
        if field == AUX:
            return pack_words(8 * count) + rng.randbytes(8 * count)
        return rng.randbytes(8)


# Walker recordings: the magic value in attr.sig_data, and the end reasons in a sample's raw data.
WALK_MAGIC = 0x6C6C696D62000002
FULL_DEPTH, UNKNOWN_CONDITION, SYSTEM_CALL = 1, 2, 5
WALK_EVENT = Event(IP | TID | TIME | PERIOD | RAW | BRANCH_STACK)


class Walk(NamedTuple):
    ip: int
    branches: Sequence[Sequence[int]]  # oldest first
    end: int
    last_ip: int | None  # None in a recording without end locations
    is_repeat: bool = False
    call_chain: Sequence[int] | None = None  # None in a recording without call stacks


def encode_walks(mappings: bytes, walks: Iterable[Walk], pid: int, magic: int = WALK_MAGIC) -> bytes:
    """Returns a pipe-mode recording in the collector's format. `mappings` are WALK_EVENT records with time 1."""
    records, sample_type = [mappings], WALK_EVENT.sample_type
    for walk in walks:
        chain = b"" if walk.call_chain is None else pack_words(len(walk.call_chain), *walk.call_chain)
        sample_type |= CALLCHAIN if chain else 0
        raw = struct.pack("<BB2x", walk.end, walk.is_repeat)
        if walk.last_ip is not None:
            raw += pack_words(walk.last_ip)
        body = struct.pack("<QIIQQ", walk.ip, pid, pid, 2, 1000) + chain
        body += struct.pack("<I", len(raw)) + raw + pack_words(len(walk.branches))
        records.append(encode_record(SAMPLE, body + pack_branches(reversed(walk.branches)), USER))
    attr = encode_record(ATTR, Event(sample_type).encode_attr()[:120] + pack_words(magic))
    return MAGIC + pack_words(16) + attr + b"".join(records)


def _encode_build_id_records(build_ids: Mapping[str, bytes], kind: int) -> bytes:
    return b"".join(encode_record(kind, struct.pack("<i20sB3x", -1, value, len(value)) + encode_string(path),
                                  USER | MISC_BUILD_ID_SIZE) for path, value in build_ids.items())


def write_pipe(stream: BinaryIO, events: Sequence[Event], records: Iterable[bytes],
               build_ids: Mapping[str, bytes] | None = None) -> None:
    stream.write(MAGIC + pack_words(16))
    stream.writelines(encode_record(ATTR, event.encode_attr() + pack_words(event.id)) for event in events)
    stream.write(_encode_build_id_records(build_ids or {}, BUILD_ID))
    stream.writelines(records)


def write_file(stream: BinaryIO, events: Sequence[Event], records: Iterable[bytes],
               build_ids: Mapping[str, bytes] | None = None) -> None:
    """Streams a file-mode recording to `stream`, which must be empty and seekable."""
    stream.write(bytes(HEADER_SIZE) + pack_words(*(event.id for event in events)))
    attrs_offset = stream.tell()
    stream.writelines(event.encode_attr() + pack_words(HEADER_SIZE + 8 * i, 8) for i, event in enumerate(events))
    data_offset = stream.tell()
    stream.writelines(records)
    data_size = stream.tell() - data_offset

    features = {}
    if build_ids:
        features[FEATURE_BUILD_ID] = _encode_build_id_records(build_ids, 0)
    if any(event.sample_type & BRANCH_STACK for event in events):
        features[FEATURE_BRANCH_STACK] = b""
    body_offset = stream.tell() + 16 * len(features)
    for body in features.values():
        stream.write(pack_words(body_offset, len(body)))
        body_offset += len(body)
    stream.writelines(features.values())

    stream.seek(0)
    stream.write(MAGIC + pack_words(HEADER_SIZE, events[0].attr_size + 16, attrs_offset, data_offset - attrs_offset,
                                    data_offset, data_size,
                                    0, 0, sum(1 << bit for bit in features), 0, 0, 0))


def encode_recording(events: Sequence[Event], records: Iterable[bytes], build_ids: Mapping[str, bytes] | None = None, *,
                     pipe: bool = False) -> bytes:
    stream = io.BytesIO()
    (write_pipe if pipe else write_file)(stream, events, records, build_ids)
    return stream.getvalue()


def get_data_section(image: bytes) -> range:
    """Returns the byte range of the data section of the file-mode recording `image`."""
    start, size = struct.unpack_from("<QQ", image, DATA_SECTION_OFFSET)
    return range(start, start + size)


def split_records(image: bytes) -> Iterator[tuple[int, bytes]]:
    """Yields (type, body) for each record of a well-formed, uncompressed file-mode recording."""
    data = get_data_section(image)
    offset = data.start
    while offset < data.stop:
        kind, _, size = struct.unpack_from("<IHH", image, offset)
        yield kind, image[offset + 8:offset + size]
        offset += size
