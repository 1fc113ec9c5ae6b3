"""What a run file holds. docs/run-files.md describes each field."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, Literal

from ..basics.devices import Device
from ..basics.units import format_k

FORMAT = 1

Status = Literal["ok", "wrong", "oom", "timeout", "crashed", "skipped"]
Key = tuple[str, str, str]  # case_id, variant, device
# Growth over the base as a fraction, by metric; and absolute budgets, by their field.
Limits = dict[str, float | None]


@dataclass(frozen=True)
class Waiver:
    case: str
    metric: str
    reason: str
    up_to: float | None = None
    expires: str | None = None  # the last day on which it holds, as YYYY-MM-DD
    once: bool = False  # it lapses when the base's suite has it too


@dataclass(frozen=True)
class Holder:
    """Memory that is alive at a peak, and what allocated it."""

    operator: str
    size_bytes: int
    where: str = ""  # file:line
    code: str = ""
    scratch: bool = False  # freed before the operator returns

    @property
    def label(self) -> str:
        return self.operator + (" scratch" if self.scratch else "")


@dataclass(frozen=True)
class Subject:
    """One variant on one case and device."""

    case_id: str
    variant: str
    device: Device
    vocab: int
    hidden: int
    rows: int
    k: int
    dtype: str

    @property
    def key(self) -> Key:
        return self.case_id, self.variant, self.device

    @property
    def name(self) -> str:
        return "/".join(self.key)

    @property
    def predicted(self) -> bool:
        return self.device.is_predicted

    @property
    def shape_id(self) -> str:
        """The case's id less its k."""
        return self.case_id.replace(f"-k{format_k(self.k)}-", "-")

    def subject_fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in Subject.__dataclass_fields__}

    def matches(self, patterns: Iterable[str]) -> bool:
        """Whether any name or glob fits the case, the variant, `case/variant` or the whole name."""
        names = (self.case_id, self.variant, f"{self.case_id}/{self.variant}", self.name)
        return any(name == glob or fnmatchcase(name, glob) for glob in patterns for name in names)


@dataclass(frozen=True)
class Measurement(Subject):
    status: Status
    reason: str = ""
    peak_bytes: int | None = None
    output_bytes: int | None = None
    peak_traced_bytes: int | None = None
    peak_rss_bytes: int | None = None
    seconds: tuple[float, ...] = ()
    rounds: tuple[int, ...] = ()  # of each sample, within its process
    processes: tuple[int, ...] = ()  # of each sample
    warmup_seconds: tuple[float, ...] = ()
    discarded: int = 0  # samples taken while the card was throttled
    check: str = ""  # how the output matched
    scored_only: bool = False  # top tokens were asked for, and it declares that it gives none
    options: dict[str, Any] = field(default_factory=dict)
    declared: dict[str, Any] = field(default_factory=dict)
    limits: Limits = field(default_factory=dict)
    holders: tuple[Holder, ...] = ()
    timeline_bytes: tuple[int, ...] = ()
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def median_seconds(self) -> float | None:
        return statistics.median(self.seconds) if self.seconds else None

    @property
    def is_broken(self) -> bool:
        return self.status in ("wrong", "crashed", "timeout")

    @property
    def outcome(self) -> str:
        return f"{self.status}: {self.reason}"

    @property
    def is_floor(self) -> bool:
        """A bare projection, timed for scale. It has no outputs to check."""
        return self.declared.get("outputs") == []


@dataclass(frozen=True)
class Selection:
    """What a run left out on purpose, so that the gate does not take it for lost."""

    only: tuple[str, ...] = ()
    devices: tuple[str, ...] = ()
    other_shards: tuple[str, ...] = ()  # their case ids

    def admits(self, subject: Subject) -> bool:
        return (
            (not self.only or subject.matches(self.only))
            and (not self.devices or subject.device.is_among(self.devices))
            and subject.case_id not in self.other_shards
        )


@dataclass(frozen=True)
class Shard:
    index: int  # from 1
    count: int


@dataclass(frozen=True)
class Run:
    measurements: tuple[Measurement, ...]
    environment: dict[str, Any] = field(default_factory=dict)
    suite: str = ""
    suite_file: str = ""  # from the repository's root; or a bundled suite's name
    suite_digest: str = ""
    command: str = ""
    started: str = ""
    commit: str = ""
    commit_time: str = ""
    dirty: bool = False
    sources: dict[str, str] = field(default_factory=dict)  # path to digest, of the code that ran
    metrics: tuple[str, ...] = ("latency", "memory")
    memory_limit_bytes: int | None = None
    selection: Selection = Selection()
    shard: Shard | None = None
    waivers: tuple[Waiver, ...] = ()
    require: tuple[str, ...] = ()
    strict: bool = False
    baseline: str = ""  # what an unpaired gate judged it against
    pair: str = ""  # shared by the two sides of a paired gate
    family: int = 0  # measurements in the run before it was sharded; the statistics allow for them
    side: Literal["", "base", "new"] = ""
    complete: bool = True
    accepted: bool = False
    reference_seconds: tuple[float, ...] = ()  # a fixed workload, once in each timing process
    totals: dict[str, int] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    def by_key(self) -> dict[Key, Measurement]:
        return {measurement.key: measurement for measurement in self.measurements}

    def is_paired_with(self, other: "Run") -> bool:
        return bool(self.pair) and self.pair == other.pair and self.side != other.side
