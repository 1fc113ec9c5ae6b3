"""A variant's `args` and `returns`, which describe a function that was not written for lpbench."""

from typing import Any

from ...basics.errors import InputError
from ...basics.units import parse_choice
from ..contracts import Contract
from ..specs import ARGS, RETURNS, SKIPPED, output_named


def parse_args(value: object) -> dict[str, Any]:
    """Fields of a `VariantSpec`. A table's keys are keywords, and keep their letter case."""
    if not isinstance(value, dict | list | str):
        raise InputError('write a list like ["logits", "token_ids"], or a table of keywords')
    listed = [value] if isinstance(value, str) else value
    names = listed.values() if isinstance(listed, dict) else listed
    args = _once_each([parse_choice("argument", each, ARGS) for each in names])
    of_head = [name for name in ("hidden", "head", "weight", "bias") if name in args]
    if "logits" in args and of_head:
        raise InputError(f"logits already have {of_head[0]} in them; give one of the two")
    if "logits" not in args and not ("hidden" in args and {"head", "weight"} & {*args}):
        raise InputError('give "logits", or "hidden" with "weight" or "head"')
    keywords = tuple(listed) if isinstance(listed, dict) else ()
    return {"args": args, "keywords": keywords, "takes": "logits" if "logits" in args else "hidden"}


def parse_returns(values: tuple[str, ...], contract: Contract) -> dict[str, Any]:
    """Fields of a `VariantSpec`. A result of the other operation is passed over."""
    returns = tuple(parse_choice("result", each, RETURNS) for each in values)
    named = _once_each([output_named(each) for each in returns if each != SKIPPED])
    outputs = tuple(each for each in named if each in contract.outputs)
    if not outputs:
        raise InputError(
            f"the operation {contract.name} checks none of these; name one of "
            f"{', '.join(contract.outputs)} or nll, or choose the other operation"
        )
    return {"returns": returns, "outputs": outputs}


def _once_each(names: list[str]) -> tuple[str, ...]:
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"{name} is given twice; remove one")
    return tuple(names)
