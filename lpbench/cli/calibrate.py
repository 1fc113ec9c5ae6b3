"""`lpbench calibrate`."""

import argparse

from ..basics.units import format_limit, parse_count, parse_percent
from ..engine.commands.calibrate import Calibration, calibrate
from . import arguments as shared
from .console import print_json, show
from .progress import progress

SLOWDOWNS = (0.07, 0.10, 0.20)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_suite(parser)
    count = shared.typed(lambda text: parse_count(text, least=0))
    parser.add_argument(
        "--gates",
        type=shared.typed(parse_count),
        default=10,
        help="of unchanged code (default: 10)",
    )
    parser.add_argument(
        "--planted", type=count, default=3, help="gates for each slowdown (default: 3)"
    )
    shared.add_list(
        parser, "--slowdowns", parse_percent, "planted in one case (default: 7%%,10%%,20%%)"
    )


def main(arguments: argparse.Namespace) -> int:
    suite, options = shared.suite_of(arguments), shared.options_of(arguments)
    sizes = (
        tuple(dict.fromkeys(filter(None, arguments.slowdowns or SLOWDOWNS)))
        if arguments.planted
        else ()
    )
    with progress() as observer:
        found = calibrate(suite, options, arguments.gates, sizes, arguments.planted, observer)
    if arguments.json:
        print_json(found)
    else:
        show(*_summary(found))
    return 0


def _summary(found: Calibration) -> list[str]:
    from scipy.special import betaincinv  # slow to import

    alarms, gates = found.false_alarms, found.gates
    # Clopper and Pearson's bound
    most = betaincinv(alarms + 1, gates - alarms, 0.95) if alarms < gates else 1
    lines = [
        f"unchanged code: {alarms} false alarms in {gates} gates (the rate is under {most:.0%}, "
        f"with 95% confidence); {found.undecided_gates} could not judge",
        f"  {found.unchanged_cases} of {found.cases} cases were found unchanged",
        *(
            f"{format_limit(each.slowdown)} slower in one case: caught in {each.caught} "
            f"of {each.gates} "
            f"gates, called unchanged in {each.passed_as_unchanged}"
            for each in found.detections
        ),
        f"a gate took {found.median_gate_seconds:.0f} s, and at most "
        f"{found.longest_gate_seconds:.0f} s",
    ]
    reliable = [each.slowdown for each in found.detections if each.caught >= 0.9 * each.gates]
    if reliable:
        lines.append(
            f"the smallest slowdown caught nine times in ten: {format_limit(min(reliable))}"
        )
    if found.supported_limit is not None:
        lines.append(
            f"this machine supports a latency limit of {found.supported_limit:.1%}: nine in ten "
            "cases ruled that out. A case stops once it clears the suite's limit, so to see if a "
            "tighter one holds, set it and calibrate again"
        )
    return lines
