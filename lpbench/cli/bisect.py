"""`lpbench bisect`."""

import argparse

from ..engine.commands.bisect import bisect
from ..reporting import json_form
from ..reporting.explaining import message
from ..reporting.wording import causes
from . import arguments as shared
from .console import print_json, show
from .progress import progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_suite(parser)
    parser.add_argument("good", metavar="GOOD", help="a commit without the regression")
    parser.add_argument("bad", metavar="BAD", help="a later commit with it")


def main(arguments: argparse.Namespace) -> int:
    suite, options = shared.suite_of(arguments), shared.options_of(arguments)
    with progress() as observer:
        found = bisect(suite, arguments.good, arguments.bad, options, observer)
    if arguments.json:
        print_json(vars(found) | {"finding": found.finding and json_form.of_finding(found.finding)})
    elif found.finding is None:
        show(f"no regression was found between {arguments.good} and {arguments.bad}")
    else:
        finding = found.finding
        show(f"{finding.metric} of {finding.name}: {message(finding)}")
        for line in causes(finding):
            show(f"    {line}")
        if found.first_bad:
            show(f"first bad commit: {found.first_bad} {found.subject}")
        else:
            show("skipped commits hide the first bad one; it is one of:", *found.candidates)
    return 0 if found.first_bad else 3
