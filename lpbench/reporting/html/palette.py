"""One colour and one marker for each variant, the same on every page."""

from collections.abc import Iterable
from dataclasses import dataclass

from ...variants import PROMPT

# Okabe and Ito's palette, which colour-blind readers can tell apart. Markers tell the rest apart.
_BUILT_IN = (
    ("#999999", "o", "●"),
    ("#56B4E9", "s", "■"),
    ("#D55E00", "^", "▲"),
    ("#E69F00", "D", "◆"),
    ("#009E73", "*", "★"),
)
_COLOURS = ("#0072B2", "#CC79A7", "#B8A800", "#8C6BB1", "#A0785A")
_MARKERS = (("v", "▼"), ("P", "✚"), ("X", "✖"), ("<", "◀"), (">", "▶"), ("p", "⬟"))


@dataclass(frozen=True)
class Look:
    colour: str
    marker: str  # matplotlib's
    glyph: str  # the same shape as text


def assign(variants: Iterable[str]) -> dict[str, Look]:
    looks = {name: Look(*look) for name, look in zip(PROMPT.names, _BUILT_IN, strict=False)}
    for index, name in enumerate(sorted(set(variants) - looks.keys())):
        looks[name] = Look(_COLOURS[index % len(_COLOURS)], *_MARKERS[index % len(_MARKERS)])
    return looks
