"""Print what the Triton kernels do, and what they declare. Needs TRITON_INTERPRET=1."""

import json
from collections import Counter

import torch
from triton.runtime.interpreter import InterpreterBuilder

from lpbench.operations.training import OPERATION
from lpbench.variants.cuda import tiling
from lpbench.variants.cuda.driver import run_route
from lpbench.variants.cuda.training import by_kernel
from lpbench.variants.cuda.training.driver import TileRoute
from lpbench.variants.cuda.work import kernel_work
from lpbench.variants.training.fused import by_route
from lpbench.workloads.cases import Case, Training
from lpbench.workloads.inputs import generate_inputs

tiling.PROGRAMS = 4
counts, addresses = Counter(), set()


def counting(name, count):
    original = getattr(InterpreterBuilder, name)

    def counted(builder, *arguments, **options):
        count(*arguments)
        return original(builder, *arguments, **options)

    setattr(InterpreterBuilder, name, counted)


def item_bytes(pointers):
    return pointers.get_element_ty().primitive_bitwidth // 8


def load(pointers, mask, *_):
    counts["loaded_bytes"] += int(mask.data.sum()) * item_bytes(pointers)
    addresses.update((int(each), item_bytes(pointers)) for each in pointers.data[mask.data])


def store(pointers, _, mask, *__):
    counts["stored_bytes"] += int(mask.data.sum()) * item_bytes(pointers)


def dot(left, right, *_):
    counts["flops"] += 2 * left.data.size * right.data.shape[1]


counting("create_masked_load", load)
counting("create_masked_store", store)
counting("create_dot", dot)

for case in (
    Case(700, 40, 70, 5, "float32", bias=True),
    Case(1024, 64, 3, 0, "float16"),
    Case(300, 100, 20, 32, "bfloat16"),
):
    inputs, _, _ = generate_inputs(case, "cpu"), counts.clear(), addresses.clear()
    temperature = 0.5 if case.bias else 1
    run_route("triton", inputs.hidden, inputs.head, inputs.token_ids, case.k, temperature)
    tiles = tiling.choose_tiling(case.rows, case.vocab, case.k, inputs.hidden.element_size())
    works = kernel_work(inputs.hidden, inputs.head, tiles, temperature != 1)
    declared = {name: sum(getattr(each, name) for each in works) for name in counts}
    # The scan reads all that the first kernel does.
    declared["distinct"], counts["distinct"] = works[1].distinct_bytes, sum(n for _, n in addresses)
    print(json.dumps([counts, declared]))


def launch_counted(work, *arguments, launch=by_kernel._launch, **constants):
    counts.clear(), addresses.clear()
    launch(work, *arguments, **constants)
    declared = {"flops": work.flops, "distinct": work.distinct_bytes}
    declared |= {"loaded_bytes": work.loaded_bytes, "stored_bytes": work.stored_bytes}
    print(json.dumps([{"flops": 0, "distinct": sum(n for _, n in addresses)} | counts, declared]))


by_kernel._launch = launch_counted
for case in (
    Case(1500, 8, 3, 0, "float16", bias=True, training=Training(chosen=3)),
    Case(700, 8, 2, 0, training=Training(frozen_head=True)),
):
    inputs = OPERATION.inputs(case, "cpu")
    route = TileRoute(by_kernel.KernelStep())
    logprobs, _ = by_route(route, inputs.hidden, inputs.head, inputs.token_ids, 1.0, False)
    torch.autograd.grad(logprobs.sum(), inputs.hidden)
