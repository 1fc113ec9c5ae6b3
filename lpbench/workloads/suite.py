"""Suite files: finding, reading and expanding them."""

import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..basics.devices import Device, parse_device
from ..basics.errors import InputError, located, unknown
from ..basics.files import read_text, text_digest
from ..basics.records import expect
from ..basics.units import parse_count, parse_seconds
from ..runs.schema import Limits, Waiver
from .cases import Case
from .grids import Grid, Source, parse_grid
from .policy import DEFAULT_LIMITS, parse_limits, parse_waiver
from .specs import BUILT_IN, VariantSpec, parse_variant
from .tables import Table, each, numbered

DEFAULT_FILE = "lpbench.toml"
MOST_BYTES = 2**20
MOST_CASES = 100_000
MOST_MEASUREMENTS = 1_000_000
MOST_THREADS = 1024

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds the suites inside the package; a checkout has them beside it.
BUNDLED = next((p for p in [_PACKAGE / "suites"] if p.is_dir()), _PACKAGE.parent / "suites")
_KEYS = ("threads", "devices", "processes", "budget", "variants", "grid", "limits", "waive")


@dataclass(frozen=True)
class Suite:
    path: Path
    digest: str
    variants: dict[str, VariantSpec]
    grids: tuple[Grid, ...]
    threads: int | None  # torch's default if None
    devices: tuple[Device, ...]  # every available one if empty
    processes: int  # that a plain run times in
    budget_seconds: float | None
    limits: dict[str, Any]
    waivers: tuple[Waiver, ...]

    @property
    def name(self) -> str:
        return self.path.stem

    def expand(self, sources: dict[Source, Case]) -> dict[Case, dict[str, Limits]]:
        """Each case's variants and their limits. Where grids overlap, the tighter limit holds."""
        found: dict[Case, dict[str, Limits]] = {}
        for number, grid in enumerate(self.grids, 1):
            limits = {
                name: DEFAULT_LIMITS | self.limits | grid.limits | self.variants[name].limits
                for name in grid.variants or self.variants
            }
            with located(f"{self.path}: grid: entry {number}"):
                for case in grid.cases(sources[grid.source] if grid.source else None):
                    known = found.setdefault(case, {})
                    known |= {n: _tighter(known.get(n), own) for n, own in limits.items()}
        return found


def find_suite(name: str | None) -> Path:
    """A path, a bundled suite's name, or by default the current folder's suite."""
    bundled = {path.stem: path for path in sorted(BUNDLED.glob("*.toml"))}
    if name is None:
        if not Path(DEFAULT_FILE).is_file():
            raise InputError(
                f"no suite was named and there is no {DEFAULT_FILE} here; name a file or one of "
                f"{', '.join(bundled)}, or write one with `lpbench init`"
            )
        return Path(DEFAULT_FILE)
    if Path(name).is_file() or "/" in name:
        return Path(name)
    if found := bundled.get(name.lower().removesuffix(".toml")):
        return found
    if name.lower().endswith(".toml"):
        return Path(name)
    raise unknown("suite", name, [*bundled, *(path.name for path in Path().glob("*.toml"))])


def read_suite(path: Path, folder: Path | None = None) -> Suite:
    """Paths in it are relative to `folder`, by default its own."""
    text = read_text(path, MOST_BYTES)
    with located(path):
        try:
            document = tomllib.loads(text)
        except (ValueError, RecursionError) as error:
            raise InputError(f"not valid TOML, or cut short: {error}") from None
        return _parse(path, text, Table(document, _KEYS), folder or path.resolve().parent)


def _parse(path: Path, text: str, table: Table, folder: Path) -> Suite:
    def parse_variants(value: object) -> dict[str, VariantSpec]:
        variants = {}
        for name, entry in expect(dict, value).items():
            with located(repr(name)):
                variants[name] = parse_variant(name, entry, folder)
        if not variants:
            raise InputError("the table is empty; list some, or remove it to run the built-in ones")
        return variants

    if "grid" not in table:
        raise InputError("has no [[grid]]; add one with vocab, hidden, rows and k")
    suite = Suite(
        path=path,
        digest=text_digest(text),
        variants=table.get("variants", parse_variants, {n: VariantSpec(n, n) for n in BUILT_IN}),
        grids=table.need("grid", numbered(lambda grid: parse_grid(grid, folder))),
        threads=table.get("threads", parse_count, None),
        devices=table.get("devices", each(parse_device), ()),
        processes=table.get("processes", parse_count, 5),
        budget_seconds=table.get("budget", parse_seconds, None),
        limits=table.get("limits", parse_limits, {}),
        waivers=table.get("waive", numbered(parse_waiver), ()),
    )
    for number, grid in enumerate(suite.grids, 1):
        for name in grid.variants:
            if name not in suite.variants:
                with located(f"grid: entry {number}: variants"):
                    raise unknown("variant", name, suite.variants)
    measurements = sum(grid.size * len(grid.variants or suite.variants) for grid in suite.grids)
    for what, count, most in (
        ("cases", sum(grid.size for grid in suite.grids), MOST_CASES),
        ("measurements", measurements, MOST_MEASUREMENTS),
        ("threads", suite.threads or 1, MOST_THREADS),
    ):
        if count > most:
            raise InputError(f"asks for {count:,} {what}, over the limit of {most:,}; use fewer")
    return suite


def _tighter(known: Limits | None, other: Limits) -> Limits:
    if known is None:
        return other
    pairs = {name: (known[name], other[name]) for name in known}
    return {n: min((x for x in pair if x is not None), default=None) for n, pair in pairs.items()}
