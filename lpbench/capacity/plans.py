"""A plan. No torch here, so the command line can hold one."""

from dataclasses import dataclass, field

FREE_SHARE = 0.8  # of a device's free memory, when no budget is given; the rest absorbs fragments


@dataclass(frozen=True)
class Wishes:
    """What a plan must keep to."""

    budget_bytes: int | None = None
    share: float = FREE_SHARE  # of the free memory, when there is no budget
    variant: str | None = None
    options: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Plan:
    """Call `prompt_logprobs` or `token_logprobs` with `variant=plan.variant, **plan.options`."""

    variant: str
    options: dict[str, int]
    peak_bytes: int  # predicted; in training, with backward and its gradients
    budget_bytes: int | None  # None if memory could not be detected
    fits: bool
    notes: tuple[str, ...] = ()
