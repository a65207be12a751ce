"""seeds.py BRANCHMILL DIRECTORY: writes valid inputs for each fuzz target to DIRECTORY/TARGET."""

import gzip
import random
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from binary_seeds import generate_binary_seeds

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e"))
from support import perf_data_builder as pd  # noqa: E402
from support import spe_builder  # noqa: E402

BASE, KERNEL = 0x400000, 0xffff_ffff_8100_0000
RING_HEADER_SIZE, RING_DATA_OFFSET = 320, 4096
OPERATIONS = (spe_builder.Operation(BASE + 8, BASE + 64, BASE, ticks=70, tid=1),
              spe_builder.Operation(BASE + 4, BASE + 8, conditional=True, not_taken=True),
              spe_builder.Operation(BASE, data=BASE + 99))
WINDOW_PATHS = [f"{key}/20270102T{end}00Z~20270102T170000Z~{commits}~{'0a' * 12}~web-1~shop.bmprof"
                for key, end, commits in [("12ab", 1720, "1-9"), ("12ab", 1710, "3-4p"), ("rest", 1705, "2-2"),
                                          ("x0f0", 1710, "1-1")]]
TEXTS = {
    "preagg": ["B 4011a0 4011a9 33 4\nB X:7f36 400bbc 2 0\nF 401170 4011b2 22\nf 1 2 3\nr 4 5 6\n",
               "T 10 20 30 4\nR ab12:10 ab12:20 ffffffffffffffff 1\n", "E cycles\r\nS 0x4005f0 1\r\n# note\n"],
    "script": ["PERF_RECORD_MMAP2 7/7: [0x400000(0x1000) @ 0 fd:01 21 0]: r-xp /bin/a\n"
               "PERF_RECORD_MMAP2 7/7: [0x500000(0x1000) @ 0x1000 <0123abcd>]: r-xp /lib/b c.so\n"
               "a 7 1.000001: PERF_RECORD_FORK(8:8):(7:7)\na 8 1.5: PERF_RECORD_COMM exec: b:8/8\n"
               "a 7/7 [001] 2.000003: 100 cycles:u: 400010 0x400008/0x400010/P/-/-/1/COND 0x500000/0x400000/M/-/-/2\n",
               " 4008bf 0x4008bf/0x400870/P/-/-/7  0x7f74/0x400875/P/-/-/1\n\t400870\n\t400999\n 0x1/0x2/-/X/A/0\n"],
    "window_names": ["".join(f"{path}\n" for path in WINDOW_PATHS),
                     "7d\n@1800000000\n2027-01-31T14:00:05.5+01:00\n20270131T140005Z\n0123ABCD\n"],
    "http_query": ["\x08since=2027-01-02T17:00 01:00&until=@1800000000&host=web-1&service=shop&format=gcc&gcc=16&plain",
                   "\x04until=1h&since=7d&host=&service",
                   "\x09since=7d&target=12AB34cd-00000000000000ff\nshop/profiles/app",
                   "\x09format=llvm&target=none-0123456789abcdef"],
    "archive_path": ["archive/12ab34cd/binary~0123456789abcdef~full~fedcba9876543210/app",
                     "archive/none/debug~00000000deadbeef~dwarf~0000000000000001/libc.so.6.debug"],
    "bolt_log": ["Debian LLVM version 22.1.8\n" * 12,
                 "BOLT-INFO: 5 out of 14 functions in the binary (35.7%) have non-empty execution profile\n"
                 "BOLT-WARNING: 2 out of 9 samples in the binary (22.2%) belong to functions with invalid profile\n"],
    "autofdo_text": ["2\n10-20:3\n30-44:1\n1\n18:5\n1\n20->30:3\n", "1\n10-20:3\n1\n20->10:3\n"],
}


def make_records(event: pd.Event) -> list[bytes]:
    rng, stack = random.Random(1), [(BASE + 32, BASE), (BASE + 32, BASE), (KERNEL, BASE + 8), (BASE, BASE + 9, 1)]
    return [event.encode_name_update("cpu/cycles/u"),
            event.encode_mmap(2**32 - 1, 0, KERNEL, 1 << 20, KERNEL, "[kernel.kallsyms]_text"),
            event.encode_comm(1, 1, "a", is_exec=True),
            event.encode_mmap(1, 2, BASE, 1 << 23, 0, "/a", build_id=b"12345678"),
            event.encode_mmap(1, 3, BASE + (1 << 21), 1 << 21, 0, "//anon", version=1), event.encode_fork(2, 4, 1),
            event.encode_sample(2, 5, BASE + 4, stack, address=BASE, rng=rng), pd.ROUND, event.encode_lost(1, 6, 3),
            event.encode_exit(2, 7)]


def generate_recordings(pipe: bool) -> Iterator[bytes]:
    all_fields_event = pd.Event((1 << 24) - 1, read_format=31, regs_user=3, regs_intr=1, branch_sample_type=1 << 17 | 8)
    data_event = pd.Event(pd.IDENTIFIER | pd.IP | pd.TIME | pd.ADDR, id=2, config=1)
    yield pd.encode_recording([pd.Event()], make_records(pd.Event()), {"/a": b"12345678"}, pipe=pipe)
    records = [*make_records(all_fields_event), data_event.encode_sample(1, 9, BASE)]
    yield pd.encode_recording([all_fields_event, data_event], records, pipe=pipe)
    switch = spe_builder.EVENT.encode_sideband(spe_builder.SWITCH_CPU_WIDE, pd.pack_words(1), 1, 8,
                                               misc=spe_builder.SWITCH_OUT)
    trace = [spe_builder.encode_auxtrace_info(), spe_builder.encode_time_conv(wrapping=(0, 255)), switch,
             spe_builder.encode_trace(*OPERATIONS)]
    yield pd.encode_recording([spe_builder.EVENT], [*trace, *make_records(spe_builder.EVENT)], pipe=pipe)


def encode_zstd_frame(data: bytes) -> bytes:
    """Encodes data as one raw block, so that a mutated byte passes through the decompressor to the parser."""
    return b"\x28\xb5\x2f\xfd\x00\x58" + (len(data) << 3 | 1).to_bytes(3, "little") + data


def generate_compressed_inputs() -> Iterator[bytes]:
    recording = next(generate_recordings(False))
    frame = encode_zstd_frame(b"".join(make_records(pd.Event())))
    yield from (gzip.compress(recording), encode_zstd_frame(recording), encode_zstd_frame(TEXTS["script"][0].encode()))
    yield pd.encode_recording([pd.Event()], [pd.encode_record(81, frame[:99]),
                                             pd.encode_record(83, pd.pack_words(len(frame) - 99) + frame[99:])])


def convert_recording(program: str, recording: bytes) -> tuple[bytes, bytes]:
    """Returns the .bmprof profile of recording, and its ring file without the unused bytes."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "perf.data")
        path.write_bytes(recording)
        subprocess.run([program, "collect", "--ring", directory, "--ring-size", "1", "--replay", path], check=True)
        ring = next(Path(directory).glob("*.ring")).read_bytes()
        (head,) = struct.unpack_from("<Q", ring, 64)
        header, batches = ring[:RING_HEADER_SIZE], ring[RING_DATA_OFFSET:RING_DATA_OFFSET + head]
        return subprocess.check_output([program, "convert", path, "-o", "-"]), header + batches


def encode_listing_page(paths: list[str], prefix: str, token: str = "") -> str:
    """Returns a ListObjectsV2 response for paths, which is truncated if token is given."""
    objects = "".join(f"<Contents><Key>{prefix}{path.replace('~', '%7E', 1)}</Key><Size>512</Size></Contents>"
                      for path in paths)
    return ('<?xml version="1.0" encoding="UTF-8"?><ListBucketResult>'
            f"<IsTruncated>{str(bool(token)).lower()}</IsTruncated>{objects}"
            f"<NextContinuationToken>{token}</NextContinuationToken></ListBucketResult>")


def generate_listings() -> Iterator[bytes]:
    """Yields a two-page listing for each combination of the flags that fuzz_s3_listing() takes."""
    for flags in range(8):
        prefix = "a+b%2Fc/" if flags & 1 else ""
        pages = [encode_listing_page(WINDOW_PATHS[:3], prefix, "a&amp;b"),
                 encode_listing_page([*WINDOW_PATHS[3:], "README"], prefix)]
        yield bytes([flags]) + "\0".join(pages).encode()


def generate_bat_notes() -> Iterator[bytes]:
    """Yields a note with one split function for each of: cold code last, cold code first as BOLT 19 numbers it."""
    block_hash = "1122334455667788"
    hot = f"01 8020 {block_hash} 03 01 03 02 02 00 {block_hash} 00 04 06 37 {block_hash} 02 20"
    for address_and_index in ("40 00", "80f0ffffffffffffff01 01"):
        descriptor = bytes.fromhex(f"{hot} 01 {address_and_index} 10 01 01 00 00 {block_hash} 01")
        yield struct.pack("<3I8s", 5, len(descriptor), 1, b"BOLT") + descriptor


def main(program: str, output_directory: str) -> None:
    profiles, rings = zip(*(convert_recording(program, recording) for recording in generate_recordings(False)))
    seeds = {
        "perf_file": list(generate_recordings(False)), "perf_pipe": list(generate_recordings(True)),
        "compressed": list(generate_compressed_inputs()), "s3_listing": list(generate_listings()),
        "spe": [b"".join(operation.encode_packets() for operation in OPERATIONS)], "ring": list(rings),
        "bat": list(generate_bat_notes()),
        "block_map": [bytes.fromhex("00" "052000" "0010000000000000" "02" "000001050208" "0100000301")],
        "manifest": [b"BMSTORE\n\1" + bytes(15) + b"\x09identity\x10\x07\x1a\x0f\x0a\x06a.ring\x10\x40\x32\x03abc"],
        "xsave": [b"\xe7" + bytes(35 + 512) + b"\xe7" + bytes(7) + b"\xe7" + bytes(6) + b"\x80" + bytes(1904)],
        "bmprof": list(profiles), "propeller": [bytes.fromhex("0a06081010201803" "120408141002") * 2],
    } | {name: [text.encode() for text in texts] for name, texts in TEXTS.items()} | generate_binary_seeds()
    for target, inputs in seeds.items():
        Path(output_directory, target).mkdir(parents=True, exist_ok=True)
        for index, data in enumerate(inputs):
            Path(output_directory, target, f"seed-{index}").write_bytes(data)


if __name__ == "__main__":
    main(*sys.argv[1:])
