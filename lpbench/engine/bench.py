"""Set a suite up for measuring: find devices and shapes, and refuse bad input early."""

import contextlib
import dataclasses
import shlex
import sys
from pathlib import Path
from typing import Any

from ..basics.errors import InputError, located, unknown
from ..basics.files import require_file
from ..measuring.launcher import Launcher
from ..measuring.messages import Device, Fault, Setup, Tree
from ..runs.schema import Selection
from ..workloads.cases import Case
from ..workloads.grids import Source
from ..workloads.specs import VariantSpec
from ..workloads.suite import BUNDLED, Suite
from .options import Observer, Options
from .revisions import Repository
from .schedule import cases_of_other_shards, choose_devices, list_tasks
from .side import Side


class Bench:
    """A suite on this machine. Its processes last as long as `stack`."""

    def __init__(
        self, suite: Suite, options: Options, observer: Observer, stack: contextlib.ExitStack
    ) -> None:
        self.suite, self.options, self.observer, self._stack = suite, options, observer, stack
        self.tree, self.repository = locate(suite)
        self._launchers: dict[str, Launcher] = {}
        probe = self.side(suite.variants)
        try:
            found, self.environment = survey(probe)
            self.found = [device.name for device in found]
            self.devices = choose_devices(options.devices or suite.devices, found)
            self.sources = {
                grid.source: self._describe(probe, grid.source)
                for grid in {grid.source: grid for grid in suite.grids}.values()
                if grid.source
            }
        except Fault as fault:
            raise InputError(f"cannot set {suite.path} up: {fault.reason}") from None
        probe.stop()
        self.selection = Selection(options.only, options.devices)
        self.all_tasks = list_tasks(suite, self.sources, self.devices)
        wanted = [task for task in self.all_tasks if self.selection.admits(task)]
        for pattern in options.only if wanted else ():  # with no match at all, the verdict says so
            if not any(task.matches([pattern]) for task in wanted):
                with located("--only"):
                    raise unknown("variant or case", pattern, suite.variants)
        self.family = len(wanted)
        others = cases_of_other_shards(wanted, options.shard) if options.shard else ()
        self.selection = dataclasses.replace(self.selection, other_shards=others)
        elsewhere = set(others)
        self.tasks = [task for task in wanted if task.case_id not in elsewhere]

    def side(
        self, specs: dict[str, VariantSpec], revision: Path | None = None, is_base: bool = False
    ) -> Side:
        options = self.options
        python = options.base_python if is_base and options.base_python else sys.executable
        if python not in self._launchers:
            uses_numba = any(spec.function == "fused" for spec in specs.values())
            launcher = Launcher(python, self.suite.threads, ("numba",) if uses_numba else ())
            self._launchers[python] = self._stack.enter_context(launcher)
        tree = dataclasses.replace(
            self.tree, revision=str(revision or ""), own_environment=python != sys.executable
        )
        limits = options.timeout_seconds, options.memory_limit_bytes
        setup = Setup(tree, "memory", self.suite.threads, *limits)
        return Side(self._launchers[python], setup, specs, self.observer, is_base)

    def check_variants(self) -> None:
        """A variant that is not there is bad input. One that is there and fails costs its rows."""
        probe = self.side(self.suite.variants)
        for name in dict.fromkeys(task.variant for task in self.tasks):
            with located(self.suite.path), contextlib.suppress(Fault):
                probe.call("probing:load", type(None), spec=self.suite.variants[name])
        probe.stop()

    @property
    def suite_file(self) -> str:
        path, root = self.suite.path.resolve(), Path(self.tree.root)
        return str(path.relative_to(root)) if path.is_relative_to(root) else self.suite.name

    def command(self, verb: str, *flags: str) -> str:
        """What repeats this run, from the repository's root."""
        return " ".join(
            [shlex.join(["lpbench", verb, self.suite_file, *flags]), *self.options.flags()]
        )

    def _describe(self, probe: Side, source: Source) -> Case:
        with located(self.suite.path):
            require_file(Path(source.capture or source.text))
            self.observer.stage(f"reading {Path(source.capture or source.model).name}", 1)
            scratch = str(probe.launcher.scratch)
            return probe.call("probing:describe_source", Case, source=source, scratch=scratch)


def locate(suite: Suite) -> tuple[Tree, Repository | None]:
    """An installed suite belongs to the current folder's repository, any other to its own."""
    folder = suite.path.resolve().parent
    is_installed = folder == BUNDLED and not (BUNDLED.parent / "pyproject.toml").exists()
    return tree_around(Path.cwd().resolve() if is_installed else folder)


def tree_around(folder: Path) -> tuple[Tree, Repository | None]:
    repository = Repository.around(folder)
    return Tree(str(repository.root if repository else folder), str(folder)), repository


def survey(side: Side) -> tuple[tuple[Device, ...], dict[str, Any]]:
    found = side.call("probing:devices", tuple[Device, ...])
    return found, side.call("probing:environment", dict[str, Any], found=found)
