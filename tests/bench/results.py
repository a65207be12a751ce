"""The measurements and performance targets of one input, formatted as a table or as JSON."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

from timing import Timing

MEGABYTE = 1e6


class Agreement(NamedTuple):
    name: str
    agrees: bool
    detail: str


class Target(NamedTuple):
    what: str
    value: float
    limit: float
    at_least: bool = False

    @property
    def is_met(self) -> bool:
        return self.value >= self.limit if self.at_least else self.value <= self.limit

    def __str__(self) -> str:
        return (f"{'met   ' if self.is_met else 'MISSED'} {self.what}: {self.value:.2f}, "
                f"target at {'least' if self.at_least else 'most'} {self.limit}")

    def to_json(self) -> dict[str, object]:
        return self._asdict() | {"met": self.is_met}


@dataclass
class Row:
    """One program's measurements. Rates and ratios use the median time."""

    name: str
    seconds: list[float]
    best_seconds: float
    median_seconds: float
    entries_per_second: float
    peak_bytes: int
    times_cat: float
    times_propeller: float


@dataclass
class Result:
    input: str
    size: int
    samples: int
    entries: int
    timings: dict[str, Timing]
    agreements: list[Agreement] = field(default_factory=list)
    speedup_targets: dict[str, tuple[str, float]] = field(default_factory=dict)  # peer -> (format, minimum speedup)
    notes: list[str] = field(default_factory=list)

    def compute_rows(self) -> list[Row]:
        cat, propeller = self.timings["cat"].median, self.timings["propeller"].median
        return [Row(name, timing.seconds, timing.best, timing.median, self.entries / timing.median,
                    timing.peak_bytes, timing.median / cat,
                    timing.median / propeller) for name, timing in self.timings.items()]

    def compute_targets(self) -> Iterator[Target]:
        rows = {row.name: row for row in self.compute_rows()}
        for row in (rows["propeller"], rows["bolt-preagg"]):
            if self.input == "big":
                yield Target(f"{row.name}, times cat", row.times_cat, 3)
            if self.input in ("big", "10gb"):
                yield Target(f"{row.name}, peak MB", row.peak_bytes / MEGABYTE, 128)
            if self.input == "3mb":
                yield Target(f"{row.name}, ms", 1e3 * row.median_seconds, 15)
        for peer, (format_name, ratio) in self.speedup_targets.items():
            yield Target(f"{format_name} over {peer}",
                         rows[peer].median_seconds / rows[format_name].median_seconds, ratio, True)
        if "bolt-fdata" in rows and self.input in ("small", "big"):
            yield Target("bolt-fdata, peak MB", rows["bolt-fdata"].peak_bytes / MEGABYTE, 300)
        if self.input == "big" and {"-j1", "-j2"} <= rows.keys():
            yield Target("two threads over one", rows["-j1"].median_seconds / rows["-j2"].median_seconds, 1.6, True)
        if self.input == "big" and "ring" in rows:
            yield Target("ring, M entries/s", rows["ring"].entries_per_second / 1e6, 50, True)

    def to_json(self) -> dict[str, object]:
        return {"input": self.input, "bytes": self.size, "samples": self.samples, "branch_entries": self.entries,
                "programs": [asdict(row) for row in self.compute_rows()],
                "targets": [target.to_json() for target in self.compute_targets()],
                "agreements": [agreement._asdict() for agreement in self.agreements], "notes": self.notes}

    def format_table(self) -> str:
        cells = [("program", "best ms", "median ms", "M entries/s", "peak MB", "x cat", "x propeller")]
        cells += [(row.name, f"{1e3 * row.best_seconds:,.1f}", f"{1e3 * row.median_seconds:,.1f}",
                   f"{row.entries_per_second / 1e6:.2f}", f"{row.peak_bytes / MEGABYTE:,.1f}", f"{row.times_cat:.2f}",
                   f"{row.times_propeller:.2f}") for row in self.compute_rows()]
        width = max(map(len, ["program", *self.timings]))
        lines = [f"{self.input}: {self.size / MEGABYTE:,.1f} MB, {self.samples:,} samples, {self.entries:,} entries"]
        lines += [name.ljust(width) + "".join(value.rjust(13) for value in values) for name, *values in cells]
        lines += map(str, self.compute_targets())
        lines += [f"{'agrees' if agrees else 'DIFFER'} {name}: {detail}" for name, agrees, detail in self.agreements]
        lines += [f"note   {note}" for note in self.notes]
        return "\n  ".join(lines)
