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
from typing import Any

import torch

from lpbench.operations.training import OPERATION
from lpbench.peers import training as peers
from lpbench.peers.floor import projection
from lpbench.variants import TRAINING_VARIANTS
from lpbench.workloads.cases import Case, Training
from lpbench.workloads.training_inputs import TrainingInputs, for_training

VOCAB, HIDDEN = 151_936, 1536
FLOORS = {
    "floor_torch": partial(projection, widen=True),
    "floor_onednn": partial(projection, library="onednn", tile=2048),
    "floor_numpy": partial(projection, library="numpy", tile=2048),
}
VARIANTS: dict[str, Callable[..., Any]] = {
    "fused": TRAINING_VARIANTS["fused"],
    "fused_keeping": partial(TRAINING_VARIANTS["fused"], keep_logits=True),
    "naive": TRAINING_VARIANTS["naive"],
    "trl": peers.trl,
    "cut_cross_entropy": peers.cut_cross_entropy,
    "trl_chunked": peers.trl_chunked,
    "verl": peers.verl,
    "liger": peers.liger,
    "linear_cross_entropy": partial(peers.linear_cross_entropy, chunk_rows=128),
}
KINDS = {
    "trained": Training(),
    "frozen": Training(frozen_head=True),
    "half ignored": Training(ignored=0.5),
}


def step(function: Callable[..., Any], inputs: TrainingInputs) -> None:
    found = function(inputs.hidden, inputs.head, inputs.token_ids, 1.0, False)
    (found if isinstance(found, torch.Tensor) else found[0]).backward(inputs.of_logprobs)
    inputs.hidden.grad = inputs.head.weight.grad = None


def calls(case: Case, names: list[str]) -> dict[tuple[str, str], Callable[[], None]]:
    plain = OPERATION.inputs(case, "cpu")
    found: dict[tuple[str, str], Callable[[], None]] = {
        (name, ""): torch.no_grad()(partial(floor, plain.hidden.detach(), plain.head))
        for name, floor in FLOORS.items()
    }
    for kind, how in KINDS.items():
        inputs = for_training(plain, how)
        for name in names if not how.ignored else ["fused"]:
            found[name, kind] = partial(step, VARIANTS[name], inputs)
    return found


def main(rows: str, dtype: str, rounds: str, *given: str) -> None:
    torch.set_num_threads(2)
    names = list(given or VARIANTS)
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
