"""A suite for a function that was not written for lpbench."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...basics.devices import CPU
from ...basics.errors import located
from ...measuring import requests
from ...measuring.parent.crew import Crew
from ...measuring.protocol import Fault, Guess, Imported, Job
from ...workloads.contracts import CONTRACTS, TRAINING
from ...workloads.suites.suite import DEFAULT_FILE, parse_suite
from ...workloads.suites.variants import parse_variant
from ..options import Observer

LOGITS, ROWS, MOST_CHUNK = 2**22, 128, 1024  # small enough for a gate of a minute or two
_HALF = "bfloat16"
# What a function may need to declare, the strictest first, and what that says about it.
_REASONS = {
    "precision": "it computes or returns in its inputs' precision",
    "mutates_input": "it overwrites an input",
}
_DECLARATIONS: tuple[dict[str, Any], ...] = (
    {},
    {"precision": "input"},
    {"mutates_input": True},
    {"precision": "input", "mutates_input": True},
)


@dataclass(frozen=True)
class Draft:
    name: str
    operation: str
    entry: dict[str, Any]
    grid: dict[str, Any]
    guesses: tuple[str, ...]
    tunable: dict[str, int]
    fault: str = ""  # why its output fails the check, whatever it declares

    @property
    def entry_text(self) -> str:
        lines = [f"{key} = {_toml(value)}" for key, value in self.entry.items()]
        return "\n".join([f"[variants.{_key(self.name)}]", *lines, ""])

    @property
    def text(self) -> str:
        top = f'operation = "{self.operation}"\n' * (self.operation == TRAINING.name)
        return f"{top}grid = [{_toml(self.grid)}]\n\n{self.entry_text}"


def draft_suite(
    crew: Crew, use: str, options: dict[str, Any], operation: str | None, observer: Observer
) -> Draft:
    spec = parse_variant(use, {"options": options}, Path.cwd())
    name = Path(spec.file).stem if spec.file else spec.module.partition(".")[0]
    observer.stage("trying", len(_DECLARATIONS) + 1)
    guess = crew.ask(requests.guess_variant, replace(spec, name=name), operation)
    observer.step("its signature and results")
    entry = {"use": use} | guess.entry
    with located(use):
        parse_variant(name, entry, Path.cwd(), CONTRACTS[guess.operation])
    draft = Draft(name, guess.operation, entry, _grid(guess), guess.guesses, guess.tunable)
    if guess.batch:
        batched = replace(
            draft, guesses=(*draft.guesses, "it takes inputs as [batch, length, ...]")
        )
        if not (found := _declared(crew, batched, observer)).fault:
            return found
        # Code for flat rows may run on batches without an error, and give nonsense.
        observer.stage("trying flat rows", len(_DECLARATIONS))
        why = f"it takes flat rows, since [batch, length, ...] gave {found.fault}"
        grid = _grid(replace(guess, batch=0))
        flat = _declared(crew, replace(draft, grid=grid, guesses=(*draft.guesses, why)), observer)
        return found if flat.fault else flat
    return _declared(crew, draft, observer)


def _grid(guess: Guess) -> dict[str, Any]:
    """With more rows than one chunk, so that the loop over chunks is checked."""
    chunk = max((each for each in guess.tunable.values() if each <= MOST_CHUNK), default=0)
    rows, args = chunk // ROWS * ROWS + ROWS, guess.entry["args"]
    given = [*args.values()] if isinstance(args, dict) else args
    grid = {"vocab": LOGITS // rows // 1000 * 1000, "hidden": 64, "rows": rows}
    trains = guess.operation == TRAINING.name
    more = {
        "batch": guess.batch,
        "dtype": ["float32", _HALF],
        "k": None if trains else [0, 20] if "k" in given else 0,
        "temperature": 0.7 if trains and "temperature" in given else None,
        "entropy": True if "entropy" in guess.trained else None,
        "ignored": "25%" if trains and "ignore_index" in given else None,
    }
    return grid | {n: x for n, x in more.items() if x is not None and (x or n == "k")}


def _declared(crew: Crew, draft: Draft, observer: Observer) -> Draft:
    """The strictest declarations under which every case passes its check."""
    faults: list[Fault] = []
    for declarations in _DECLARATIONS:
        reasons = tuple(_REASONS[key] for key in declarations)
        tried = replace(draft, entry=draft.entry | declarations, guesses=draft.guesses + reasons)
        dtype, fault = _first_fault(crew, tried)
        if fault and fault.status == "crashed" and dtype == _HALF:
            guesses = (*draft.guesses, f"it is for float32 alone, since {_HALF} gave {fault}")
            grid = draft.grid | {"dtype": "float32"}
            return _declared(crew, replace(draft, grid=grid, guesses=guesses), observer)
        observer.step(
            f"{', '.join(declarations) or 'the plain contract'}: {fault.status if fault else 'ok'}"
        )
        if not fault:
            return tried
        faults.append(fault)
    return replace(draft, fault=f"{faults[-1].status}: {faults[-1].reason}")


def _first_fault(crew: Crew, draft: Draft) -> tuple[str, Fault | None]:
    suite = parse_suite(draft.text, Path(DEFAULT_FILE))
    for case in suite.expand({}):
        try:
            job = Job(case, suite.variants[draft.name], CPU)
            if wrong := crew.ask(requests.inspect, job, False, Imported()).wrong:
                return case.dtype, Fault("wrong", wrong)
        except Fault as fault:
            return case.dtype, fault
    return "", None


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{_key(key)} = {_toml(each)}' for key, each in value.items())} }}"
    return json.dumps(value, ensure_ascii=False)


def _key(name: str) -> str:
    return name if name.isascii() and name.isidentifier() else _toml(name)
