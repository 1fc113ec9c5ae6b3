"""Make code that is written for CUDA run on `meta` tensors as it would there."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_SOFTMAXES = {"softmax": torch._softmax, "log_softmax": torch._log_softmax}


class AsOnCuda(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if func == Tensor.is_cuda.__get__ and args[0].is_meta:  # type: ignore[attr-defined]
            return True
        if "device" in kwargs:
            kwargs["device"] = _meta_for_cuda(kwargs["device"])
        if name == "to":
            args = tuple(map(_meta_for_cuda, args))
        if name == "cuda":
            return args[0].to("meta")
        if name in _SOFTMAXES and args and args[0].dtype == torch.float16:
            # Only CUDA widens float16 inside the kernel; elsewhere the input is cast first.
            named = dict(zip(("dim", "dtype"), args[1:], strict=False)) | kwargs
            if named.get("dtype") == torch.float32 and named.get("dim") is not None:
                return _SOFTMAXES[name](args[0], named["dim"], True)
        return func(*args, **kwargs)


def _meta_for_cuda(value: Any) -> Any:
    is_device = isinstance(value, str | torch.device) and not isinstance(value, Tensor)
    return "meta" if is_device and str(value).startswith("cuda") else value


@contextlib.contextmanager
def skipping_triton(note: Callable[[str], None]) -> Iterator[None]:
    """Launches on `meta` tensors do nothing but report the kernel's name."""
    runtime = sys.modules.get("triton.runtime")
    if runtime is None:  # then there is no kernel to launch
        yield
        return
    interface = runtime.KernelInterface  # the base of plain, autotuned and interpreted kernels
    original = interface.__getitem__

    def launcher(kernel: Any, grid: Any) -> Callable[..., Any]:
        def launch(*args: Any, **kwargs: Any) -> Any:
            if not any(getattr(value, "is_meta", False) for value in (*args, *kwargs.values())):
                return original(kernel, grid)(*args, **kwargs)
            inner = kernel
            while hasattr(inner, "fn"):
                inner = inner.fn
            return note(f"Triton kernel {inner.__name__}")

        return launch

    interface.__getitem__ = launcher
    try:
        yield
    finally:
        interface.__getitem__ = original
