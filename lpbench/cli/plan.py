"""`lpbench plan`."""

import argparse

from ..basics.devices import PREDICTED, parse_device
from ..basics.errors import InputError
from ..basics.units import format_bytes, format_limit, parse_bytes, parse_percent
from ..capacity.plans import FREE_SHARE, Wishes
from ..engine.bench.places import crew_here
from ..engine.commands.devices import list_devices
from ..engine.commands.plan import plan_case
from ..variants import PROMPT
from . import naming
from .arguments import typed
from .console import print_json, show
from .progress import progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--variant",
        help=f"a built-in variant (default: {PROMPT.default} if it fits, else {PROMPT.reference})",
    )
    naming.add_shape(parser, "tokens to score")
    naming.add_options(parser)
    help = "cpu, cuda, cuda:N or cuda-predicted (default: cuda if there is a card, or else cpu)"
    parser.add_argument("--device", type=typed(parse_device), help=help)
    parser.add_argument(
        "--memory", type=typed(parse_bytes), metavar="SIZE", help="what the call may take"
    )
    help = f"without --memory, the share of the free memory (default: {format_limit(FREE_SHARE)}%)"
    parser.add_argument(
        "--share", type=typed(parse_percent), default=FREE_SHARE, metavar="PERCENT", help=help
    )
    parser.add_argument(
        "--tune", action="store_true", help="time the best few, and take the fastest"
    )


def main(arguments: argparse.Namespace) -> int:
    case, given = naming.case_of(arguments, arguments.rows), naming.options_of(arguments)
    contract = naming.contract_of(arguments)
    if not 0 < arguments.share <= 1:
        raise InputError("--share must be above 0% and at most 100%")
    if arguments.tune and arguments.device == PREDICTED:
        raise InputError(f"--tune times real calls, which {PREDICTED} cannot make; leave it out")
    with crew_here() as crew, progress() as observer:
        real = list_devices(crew, arguments.device)[-1].name
        device, tune_on = arguments.device or real.kind, real if arguments.tune else None
        wishes = Wishes(arguments.memory, arguments.share, arguments.variant, given)
        plan = plan_case(crew, case, device, wishes, tune_on, observer)
    if arguments.json:
        about = {"device": device, "predicted": True, "pass": contract.passes}
        print_json(vars(plan) | about | naming.left_out_field(contract))
    else:
        settings = ", ".join(
            [f'variant="{plan.variant}"', *(f"{n}={v}" for n, v in plan.options.items())]
        )
        passes = naming.passes_of(contract)
        peak = f"predicted peak on {device}, {passes}: {format_bytes(plan.peak_bytes)}"
        if plan.budget_bytes is not None:
            peak += (
                f", which {'fits' if plan.fits else 'DOES NOT FIT'} in "
                f"{format_bytes(plan.budget_bytes)}"
            )
        show(
            settings,
            peak,
            *(f"{'note' if plan.fits else 'warning'}: {note}" for note in plan.notes),
            *naming.left_out(contract),
        )
    # A value that the user set wins, so for it a warning is enough.
    return 0 if plan.fits or given else 1
