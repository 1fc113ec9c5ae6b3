"""Groups of workers that are started when they are needed, and again after they have ended."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Concatenate, ParamSpec, TypeVar

from ..protocol import Fault, Grouping, Job, Request, Setup
from .combining import combined
from .group import Group, TotalsListener
from .launcher import Launcher

if TYPE_CHECKING:
    from ..worker.workspace import Workspace

P = ParamSpec("P")
R = TypeVar("R")
MOST_WORKERS = 32  # each holds torch and a case's inputs


class Crew:
    """A request goes to the group for the `Job` or `Grouping` that is its first argument."""

    def __init__(
        self, launcher: Launcher, setup: Setup, on_totals: TotalsListener = lambda *_: None
    ) -> None:
        self.launcher, self.setup, self._on_totals = launcher, setup, on_totals
        self._groups: dict[Grouping, Group] = {}

    def ask_all(
        self, task: "Callable[Concatenate[Workspace, P], R]", /, *args: P.args, **kwargs: P.kwargs
    ) -> list[R]:
        """Each rank's reply to one of `requests`. Raises `Fault` or `InputError`."""
        return self._started(args).ask(Request(str(task), args, kwargs))

    def begin(
        self, task: "Callable[Concatenate[Workspace, P], R]", /, *args: P.args, **kwargs: P.kwargs
    ) -> None:
        """Work on it while another crew is asked. The next `ask` must be for the same."""
        self._started(args).begin(Request(str(task), args, kwargs))

    def ask(
        self, task: "Callable[Concatenate[Workspace, P], R]", /, *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """The ranks' replies as one."""
        return combined(self.ask_all(task, *args, **kwargs))

    def stop(self) -> None:
        while self._groups:
            self._groups.popitem()[1].stop()

    def _started(self, arguments: tuple[object, ...]) -> Group:
        first = arguments[0] if arguments else None
        wanted = first.grouping if isinstance(first, Job) else first
        grouping = wanted if isinstance(wanted, Grouping) else Grouping()
        if len(grouping.workers) > MOST_WORKERS:
            step = "use fewer, or predict it"
            raise Fault("skipped", f"at most {MOST_WORKERS} ranks are run on one machine; {step}")
        if grouping not in self._groups or not self._groups[grouping].is_alive:
            setup = replace(self.setup, grouping=grouping)
            self._groups[grouping] = Group(self.launcher, setup, self._on_totals)
        return self._groups[grouping]
