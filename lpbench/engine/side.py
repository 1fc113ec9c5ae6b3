"""One side of a run: its code, its worker and its measurements so far."""

import dataclasses
from typing import Any, Literal, TypeVar

from ..measuring.launcher import Launcher, Worker
from ..measuring.messages import Job, Origins, Setup
from ..runs.schema import Key, Limits, Measurement
from ..workloads.specs import VariantSpec
from .options import Observer
from .schedule import Task

T = TypeVar("T")


class Side:
    def __init__(
        self,
        launcher: Launcher,
        setup: Setup,
        specs: dict[str, VariantSpec],
        observer: Observer,
        is_base: bool = False,
    ) -> None:
        self.launcher, self.setup, self.specs = launcher, setup, specs
        self.observer, self.is_base = observer, is_base
        self.limits: dict[Key, Limits] = {}  # where they differ from the task's
        self.listed: set[str] = set()  # the variants in another revision's own suite
        self.slowdowns: dict[Key, float] = {}  # planted by `calibrate`
        self.measurements: dict[Key, Measurement] = {}
        self.origins: dict[str, Origins] = {}  # of each variant, on its first case
        self.sources: dict[str, str] = {}
        self.shared: set[str] = set()
        self.reference_seconds: list[float] = []
        self.worker_totals: dict[str, dict[str, int]] = {}
        self._worker: Worker | None = None

    def call(
        self,
        task: str,
        returns: type[T],
        role: Literal["memory", "timing"] = "memory",
        **given: Any,
    ) -> T:
        """Run a task of the `measuring` package, in a new worker if the last one has ended."""
        if not self._worker or not self._worker.alive or self._worker.setup.role != role:
            self.stop()
            setup = dataclasses.replace(self.setup, role=role)
            self._worker = self.launcher.start(setup, self._on_totals)
        return self._worker.call(f"measuring.{task}", returns, **given)

    def stop(self) -> None:
        if self._worker:
            self._worker.stop()

    def job(self, task: Task) -> Job:
        return Job(task.case, self.specs[task.variant], task.device)

    def is_ok(self, task: Task) -> bool:
        return task.key in self.measurements and self.measurements[task.key].status == "ok"

    def record(self, task: Task, **fields: Any) -> None:
        if task.key in self.measurements:
            found = dataclasses.replace(self.measurements[task.key], **fields)
        else:
            spec, limits = self.specs[task.variant], self.limits.get(task.key, task.limits)
            about: dict[str, Any] = {
                "options": spec.options,
                "declared": spec.declared,
                "limits": limits,
            }
            found = Measurement(**task.subject_fields(), **about, **fields)
        self.measurements[task.key] = found
        if not self.is_base:
            self.observer.measured(found)

    def _on_totals(self, worker: str, totals: dict[str, int]) -> None:
        self.worker_totals[worker] = totals
        if not self.is_base:
            self.observer.totals(worker, totals)
