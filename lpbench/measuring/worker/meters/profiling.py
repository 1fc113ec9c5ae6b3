"""Follow a real call's allocations through the profiler's memory events."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch._C._profiler import _EventType, _RecordFunctionFast
from torch.autograd.profiler import profile
from torch.overrides import TorchFunctionMode

from ....predicting.ledger import Account, Ledger
from ....predicting.source_lines import current_line, run_variant
from ....runs.parts import Holder

_LINE = "lpbench line\t"


def profile_call(call: Callable[[], Any], device: str) -> tuple[Any, Account, bool]:
    """The result, the account of its peak, and whether `torch.compile` had a part in it."""
    with profile(profile_memory=True, use_kineto=True) as profiler:
        result = call()
    assert profiler.kineto_results is not None
    events = list(_walk(profiler.kineto_results.experimental_event_tree(), "", None))
    ledger = Ledger()
    allocated_in: dict[int, Any] = {}
    allocations = [each for each in events if each[0].tag == _EventType.Allocation]
    for event, line, operator in sorted(allocations, key=lambda each: each[0].start_time_ns):
        fields = event.extra_fields
        if str(fields.device) != device:
            continue
        if fields.alloc_size > 0:
            name = operator.name.removeprefix("aten::") if operator else "allocation"
            where, _, code = line.partition("\t")
            ledger.allocate(fields.ptr, Holder(name, fields.alloc_size, where, code))
            allocated_in[fields.ptr] = operator
        else:
            ledger.free(
                fields.ptr, operator is not None and allocated_in.get(fields.ptr) is operator
            )
    compiled = any(event.name.startswith("Torch-Compiled Region") for event, _, _ in events)
    return result, ledger.account(), compiled


def with_source_lines(call: Callable[[], Any]) -> Any:
    """Make the call with each torch function inside a profiler range that names its line."""
    with _Lines():
        return run_variant(call)


class _Lines(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        is_property = getattr(func, "__name__", "") == "__get__"
        with contextlib.nullcontext() if is_property else _range():
            return func(*args, **(kwargs or {}))


def _range() -> Any:
    return _RecordFunctionFast(_LINE + "\t".join(current_line()))


def _walk(events: list[Any], line: str, operator: Any) -> Iterator[tuple[Any, str, Any]]:
    """Each event, with the line and the outermost operator that it lies in."""
    for event in events:
        yield event, line, operator
        if event.name.startswith(_LINE):
            yield from _walk(event.children, event.name.removeprefix(_LINE), operator)
        else:
            is_first = operator is None and "::" in event.name
            yield from _walk(event.children, line, event if is_first else operator)
