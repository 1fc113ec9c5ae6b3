"""Run a function on `meta` tensors and follow every storage's lifetime."""

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ..basics.devices import CUDA, Device
from ..basics.errors import InputError
from ..runs.parts import Holder
from . import cpu_rules, cuda_rules
from .as_on_cuda import AsOnCuda, skipping_triton
from .ledger import Account, Ledger
from .operators import Operation, Rule
from .shapes import Shapes, meta_tensors
from .source_lines import current_line, run_variant
from .threads import on_other_threads

RULES_VERSION = 1  # raise it when a rule changes, so that stored predictions are not compared


class Unpredictable(InputError):
    """The function needs the values of a tensor, and `meta` tensors have none."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"cannot predict: {what} depends on a tensor's values, which a prediction does not "
            "have; skip that step when tensor.is_meta, or measure on a real device"
        )


@dataclass(frozen=True)
class Prediction(Account):
    assumed: tuple[str, ...]  # operators and kernels with no rule, taken to have no scratch
    in_threads: bool  # some were called from threads of the function's own


def predict(
    call: Callable[[], Any],
    device: Device = CUDA,
    scratch: bool = True,
    ledger: Ledger | None = None,
) -> Prediction:
    """The peak of `call`. Without `scratch`, only tensors count.

    A `ledger` goes on showing what the call has left alive.
    """
    table = cpu_rules if device.is_cpu else cuda_rules
    trace = _Trace(table.RULES if scratch else {}, table.GRANULE_BYTES, ledger or Ledger())

    @contextlib.contextmanager
    def tracing() -> Iterator[None]:
        with contextlib.nullcontext() if device.is_cpu else AsOnCuda(), _Tracer(trace):
            yield

    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))  # it hides what composites are made of
        stack.enter_context(torch.no_grad())
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if not device.is_cpu:
            stack.enter_context(skipping_triton(trace.assumed.add))
        stack.enter_context(tracing())
        stack.enter_context(on_other_threads(tracing))
        try:
            result = run_variant(call)
        except (TypeError, RuntimeError) as error:  # such as .numpy(), which is no operator
            if "meta" not in str(error).lower():
                raise
            raise Unpredictable(f"a step ({str(error).splitlines()[0]})") from None
        account = trace.ledger.account()
    del result
    in_threads = bool(trace.threads - {threading.get_ident()})
    return Prediction(**vars(account), assumed=tuple(sorted(trace.assumed)), in_threads=in_threads)


class _Tracer(TorchDispatchMode):
    """One for each thread."""

    def __init__(self, trace: "_Trace") -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.trace = trace

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        with self.trace.lock:
            return self.trace.run(func, args, kwargs or {})


class _Trace:
    def __init__(self, rules: dict[str, Rule], granule: int, ledger: Ledger) -> None:
        self.rules, self.granule, self.ledger = rules, granule, ledger
        self.shapes, self.lock = Shapes(), threading.RLock()
        self.assumed: set[str] = set()
        self.threads: set[int] = set()

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.threads.add(threading.get_ident())
        if func.is_view:
            return func(*args, **kwargs)
        name = func.overloadpacket.__name__
        inputs = meta_tensors((*args, *kwargs.values()))
        before = {t.untyped_storage()._cdata: t.untyped_storage().nbytes() for t in inputs}
        where, code = current_line()
        try:
            result = self.shapes.run(func, args, kwargs)
        except (RuntimeError, NotImplementedError) as error:
            needs_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
            if needs_values.intersection(func.tags) or "meta tensor" in str(error):
                raise Unpredictable(f"`{code}` at {where}" if where else name) from None
            raise
        outputs = meta_tensors([result])
        for storage in (tensor.untyped_storage() for tensor in outputs):
            key = storage._cdata
            if before.get(key) != storage.nbytes():  # new, or resized in place
                if key not in self.ledger.alive:
                    weakref.finalize(storage, self.ledger.free, key)
                self.ledger.allocate(key, Holder(name, self._round(storage.nbytes()), where, code))
        if outputs and (size := self._scratch(func, args, kwargs, outputs)):
            self.ledger.allocate("scratch", Holder(name, self._round(size), where, code, True))
            self.ledger.free("scratch")
        return result

    def _scratch(self, func: Any, args: tuple[Any, ...], kwargs: Any, outputs: list[Tensor]) -> int:
        name, names, defaults = _schema(func)
        rule = self.rules.get(name)
        if rule is None and torch.Tag.pointwise in func.tags:
            rule = self.rules.get("pointwise")
        if rule is None:
            if torch.Tag.inplace_view not in func.tags:
                self.assumed.add(name)
            return 0
        given = dict(zip(names, args, strict=False)) | kwargs
        return rule(
            Operation(given | {n: v for n, v in defaults.items() if n not in given}, outputs)
        )

    def _round(self, size: int) -> int:
        return size + -size % self.granule


@functools.cache
def _schema(func: Any) -> tuple[str, list[str], dict[str, Any]]:
    """The operator's name less any in-place mark, its arguments' names, and their defaults."""
    name, arguments = func.overloadpacket.__name__, func._schema.arguments
    name = name.strip("_").removeprefix("i") if name.startswith("__") else name.removesuffix("_")
    defaults = {each.name: each.default_value for each in arguments if each.has_default_value()}
    return name, [each.name for each in arguments], defaults
