"""A temperature: one positive number, or a tensor with one for each row."""

import math
from numbers import Real

import torch
from torch import Tensor

from .head import describe

Temperature = float | Tensor
_LEAST = torch.finfo(torch.float32).tiny


def flat_temperature(temperature: object, shape: torch.Size, device: torch.device) -> Temperature:
    """For rows of that shape, as variants take it. A tensor's values are not checked here."""
    if not isinstance(temperature, Tensor):
        if isinstance(temperature, bool) or not isinstance(temperature, int | float | Real):
            raise ValueError(f"temperature is {temperature!r}; give a positive number or a tensor")
        if not _LEAST <= temperature <= 1 / _LEAST:  # type: ignore[operator]
            if torch.compiler.is_compiling():  # where a value cannot be shown
                raise ValueError("temperature must be positive and finite")
            raise ValueError(_not_positive("temperature", temperature))
        return float(temperature)
    if temperature.requires_grad and torch.is_grad_enabled():
        raise ValueError("temperature needs a gradient, and none is computed for it; detach it")
    if temperature.dim() and temperature.shape != shape:
        raise ValueError(
            f"temperature must be a number or a tensor {list(shape)}, with one for each row of "
            f"hidden, not {describe(temperature)}"
        )
    if temperature.dim() and temperature.device != device:
        raise ValueError(
            f"temperature is on {temperature.device} but hidden is on {device}; "
            "move one with .to(...)"
        )
    return temperature.detach().to(device, torch.float32).expand(shape).reshape(-1)


def check_temperatures(temperature: Temperature, ignored: Tensor | None = None) -> None:
    """An `ignored` row may have any."""
    if not isinstance(temperature, Tensor) or temperature.is_meta:
        return
    is_usable = (temperature >= _LEAST) & (temperature < math.inf)
    if ignored is not None:
        is_usable |= ignored
    if torch.compiler.is_compiling():  # where a value cannot be read
        torch._assert_async(is_usable.all(), "a temperature is not positive and finite")
    elif not is_usable.all():
        row = int(is_usable.byte().argmin())
        raise ValueError(_not_positive(f"row {row}'s temperature", float(temperature[row])))


def of_rows(temperature: Temperature, rows: slice) -> Temperature:
    return temperature[rows] if isinstance(temperature, Tensor) else temperature


def is_one(temperature: Temperature) -> bool:
    return not isinstance(temperature, Tensor) and temperature == 1


def tempered(logits: Tensor, temperature: Temperature) -> Tensor:
    """`logits` [rows, vocab], divided in float32."""
    return logits if is_one(temperature) else logits.float() / _column(temperature)


def temper_(values: Tensor, temperature: Temperature) -> Tensor:
    """The same in place, for float32 `values`."""
    return values if is_one(temperature) else values.div_(_column(temperature))


def inverses(temperature: Temperature, rows: int, device: torch.device) -> Tensor:
    if isinstance(temperature, Tensor):
        return temperature.float().reciprocal()
    return torch.full((rows,), 1 / temperature, dtype=torch.float32, device=device)


def _column(temperature: Temperature) -> Temperature:
    return temperature[:, None] if isinstance(temperature, Tensor) else temperature


def _not_positive(name: str, value: object) -> str:
    step = ". For tokens that were chosen greedily, give 1" if value == 0 else ""
    return f"{name} is {value}; it must be positive and finite{step}"
