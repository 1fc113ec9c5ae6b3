"""Time forward and backward beside the floor and the peers, for docs/performance.md.

    python benchmarks/training_speed.py ROWS DTYPE ROUNDS [NAME ...]

Everything takes turns in one process, and no output is checked. `suites/training_peers.toml`
checks and meters them too, and takes hours.
"""

import dataclasses
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import torch

from lpbench.measuring.protocol import Tree
from lpbench.measuring.worker.code.loading import Loader
from lpbench.operations.calling import Bound
from lpbench.operations.training import OPERATION
from lpbench.peers.floor import projection
from lpbench.workloads.cases import Case, Training
from lpbench.workloads.suites.suite import find_suite, read_suite
from lpbench.workloads.training_inputs import for_training

VOCAB, HIDDEN = 151_936, 1536
FLOORS = {
    "floor_torch": partial(projection, widen=True),
    "floor_onednn": partial(projection, library="onednn", tile=2048),
    "floor_numpy": partial(projection, library="numpy", tile=2048),
}
SUITE = read_suite(find_suite("training_peers"))
NAMES = [name for name, spec in SUITE.variants.items() if spec.outputs and name != "recomputed"]
KINDS = {
    "trained": Training(),
    "frozen": Training(frozen_head=True),
    "half ignored": Training(ignored=0.5),
}


def step(bound: Bound) -> None:
    bound.call({})()


def calls(case: Case, names: list[str]) -> dict[tuple[str, str], Callable[[], None]]:
    plain, loader = OPERATION.inputs(case, "cpu"), Loader(Tree(".", "."))
    found: dict[tuple[str, str], Callable[[], None]] = {
        (name, ""): torch.no_grad()(partial(floor, plain.hidden.detach(), plain.head))
        for name, floor in FLOORS.items()
    }
    for kind, how in KINDS.items():
        inputs = for_training(plain, how)
        for name in names if not how.ignored else ["fused"]:
            found[name, kind] = partial(step, loader.load(SUITE.variants[name]).bind(inputs))
    return found


def main(rows: str, dtype: str, rounds: str, *given: str) -> None:
    torch.set_num_threads(2)
    names = list(given or NAMES)
    case = Case(VOCAB, HIDDEN, int(rows), 0, dtype, training=Training(frozen_head=True))
    for call in calls(dataclasses.replace(case, vocab=4096), names).values():
        call()  # imports and compiles
    timed, seconds = calls(case, names), defaultdict(list)
    for (name, _), call in timed.items():
        if name in (*FLOORS, "cut_cross_entropy"):  # their buffers and code depend on the shape
            call()
    for _ in range(int(rounds)):
        for key, call in timed.items():
            time.sleep(0.2)  # for another library's threads to fall asleep
            start = time.perf_counter()
            call()
            seconds[key].append(time.perf_counter() - start)
    floor = min(statistics.median(seconds[name, ""]) for name in FLOORS)
    for (name, kind), found in seconds.items():
        each = ", ".join(f"{x:.2f}" for x in found)
        print(f"{name} {kind}: {statistics.median(found) / floor:.2f} floors ({each} s)")


if __name__ == "__main__":
    main(*sys.argv[1:])
