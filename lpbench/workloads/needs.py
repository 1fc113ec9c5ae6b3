"""What a case needs of a variant, and whether the variant's `args` give it that."""

from collections.abc import Iterable

from .cases import Case
from .specs import VariantSpec

_THROUGH_THE_HEAD = ("head", "logits")
BIAS, SOFTCAP, SCALE, PADDING = "a bias", "a soft cap", "a scale", "padding in its weight"
WIDE_LOGITS, TEMPERATURE, IGNORED_ROWS = "float32 logits", "a temperature", "ignored rows"
TOP_K, SHARDS, UNEVEN_SHARDS = "a top k", "a sharded head", "shards of unequal size"
# The arguments that would serve each need.
_SERVED_BY = {
    BIAS: ("bias", *_THROUGH_THE_HEAD),
    **dict.fromkeys((SOFTCAP, SCALE, PADDING, WIDE_LOGITS), _THROUGH_THE_HEAD),
    TEMPERATURE: ("temperature",),
    IGNORED_ROWS: ("ignore_index",),
    TOP_K: ("k",),
    SHARDS: ("head", "group"),
    UNEVEN_SHARDS: ("head",),  # which alone says where a shard starts
}


def needs_of(case: Case) -> list[str]:
    how, ranks = case.training, case.tensor_parallel
    found = {
        BIAS: case.bias,
        SOFTCAP: case.softcap,
        SCALE: case.scale != 1,
        PADDING: case.padding,
        WIDE_LOGITS: case.logits_dtype,
        TEMPERATURE: how and how.temperature != 1,
        IGNORED_ROWS: how and how.ignored,
        TOP_K: case.k,
        SHARDS: ranks > 1,
        UNEVEN_SHARDS: ranks > 1 and (case.padding or case.vocab % ranks),
    }
    return [need for need, is_there in found.items() if is_there]


def serves(spec: VariantSpec, need: str) -> bool:
    """The plain contract serves them all, but that logits alone tell nothing of other ranks."""
    is_plain = not spec.args and need not in (SHARDS, UNEVEN_SHARDS)
    return is_plain or any(name in spec.arguments for name in _SERVED_BY[need])


def unserved(spec: VariantSpec, needs: Iterable[str]) -> str:
    """Why its `args` cannot do such a case's work, if they cannot."""
    for need in needs:
        if not serves(spec, need):
            return f"the case has {need}, and its args lack {' or '.join(_SERVED_BY[need])}"
    return ""


def not_given(spec: VariantSpec, case: Case) -> str:
    """Why its results are not what a case asks for, if they are not."""
    wanted = "entropy" if case.training and case.training.entropy else "logprobs"
    if case.training and spec.outputs and wanted not in spec.outputs:
        return f"the case asks for {wanted}, which it does not give"
    if case.tensor_parallel > 1 and not spec.outputs:
        return "a floor cannot shard"
    return ""


def mismatch(spec: VariantSpec, case: Case) -> str:
    """Why a variant cannot do a case's work, if it cannot."""
    return not_given(spec, case) or unserved(spec, needs_of(case))
