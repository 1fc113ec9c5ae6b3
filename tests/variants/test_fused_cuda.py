import json
from pathlib import Path

import pytest
import torch

from lpbench import Head, assert_equivalent
from lpbench.variants import VARIANTS
from lpbench.variants.cuda.driver import route, run_route
from lpbench.variants.cuda.tiling import choose_tiling
from lpbench.workloads.cases import Case
from lpbench.workloads.inputs import generate_inputs
from tests.support import finish, lpbench, python

SHARED_BYTES = {80: 163 * 1024, 90: 227 * 1024, 100: 227 * 1024}  # the most for one block


@pytest.mark.slow
def test_the_kernels_pass_every_edge_case_in_the_interpreter(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    done = lpbench(
        "check", f"{Path(__file__).with_name('interpreted.py')}:logprobs", "--device", "cpu"
    )
    assert done.code == 0, done.out


@pytest.mark.slow
def test_the_training_kernels_pass_the_small_edge_cases_in_the_interpreter():
    pytest.importorskip("triton")
    script = Path(__file__).with_name("interpreted_training.py")
    done = finish(python(script, env={"TRITON_INTERPRET": "1"}))
    assert done.code == 0 and len(done.out.splitlines()) > 120, (done.out[-100:], done.err)


@pytest.mark.slow
def test_the_kernels_do_the_work_that_they_declare():
    pytest.importorskip("triton")
    done = finish(python(Path(__file__).with_name("counted.py"), env={"TRITON_INTERPRET": "1"}))
    cases = list(map(json.loads, done.out.splitlines()))
    assert len(cases) == 6, done.err
    for counted, declared in cases:
        assert counted == declared and len(counted) == 4


@pytest.mark.parametrize("capability", SHARED_BYTES)
@pytest.mark.parametrize(
    ("dtype", "pointer", "rows", "k"),
    [
        (torch.float32, "*fp32", 1024, 0),
        (torch.float16, "*fp16", 8, 1),
        (torch.bfloat16, "*bf16", 1024, 32),
    ],
)
@pytest.mark.slow
def test_the_kernels_compile_within_shared_memory(capability, dtype, pointer, rows, k):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from lpbench.variants.cuda import kernels, launch

    weight = torch.empty(151936, 1536, dtype=dtype, device="meta")
    head, tiling = (
        Head(weight, weight[:, 0], softcap=30.0),
        choose_tiling(rows, 151936, k, dtype.itemsize),
    )
    fixed = launch.constants(head, tiling, widens=False)
    fixed |= {
        "BLOCK_TOKENS": tiling.block_tokens,
        "SLOTS": tiling.slots,
        "TEMPERED": k > 0,
        "hidden_step": 1,
        "weight_step": 1,
    }
    types = dict.fromkeys(("hidden", "weight", "bias"), pointer) | {"counts": "*i32"}
    types |= dict.fromkeys(("scored", "inverses", "maxima", "totals"), "*fp32")
    types |= {"ids": "*i64", "candidates": "*i64", "softcap": "fp32", "scale": "fp32"}
    for kernel in (kernels.score_tokens, kernels.scan_vocabulary):
        names = kernel.arg_names
        signature = {n: "constexpr" if n in fixed else types.get(n, "i32") for n in names}
        # As a real launch finds them; aligned loads are what get pipelined through shared memory.
        aligned = ("hidden", "weight", "hidden_row_step", "weight_row_step")
        hints = {(names.index(name),): [["tt.divisibility", 16]] for name in aligned}
        source = ASTSource(kernel, signature, {n: fixed[n] for n in names if n in fixed}, hints)
        built = triton.compile(source, GPUTarget("cuda", capability, 32), launch.OPTIONS)
        assert built.asm["cubin"]
        assert 0 < built.metadata.shared <= SHARED_BYTES[capability]


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "pointer"), [(80, "*fp16"), (90, "*bf16"), (100, "*fp32")])
def test_the_training_kernels_compile(capability, pointer):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from lpbench.variants.cuda.launch import OPTIONS
    from lpbench.variants.cuda.training import by_kernel, kernels

    fixed = {"KIND": ("*fp32", "*fp16", "*bf16").index(pointer), "BLOCK": by_kernel.BLOCK_TOKENS}
    fixed |= {"HAS_BIAS": True, "HAS_SOFTCAP": True, "CHOSEN": 40, "WEIGHS": True}
    types = dict.fromkeys(("products", "out", "bias"), pointer) | dict.fromkeys(fixed, "constexpr")
    types |= dict.fromkeys(("products_step", "out_step", "bias_step", "first", "count"), "i32")
    types |= {"tokens": "*i64", "anchors": "*i64", "softcap": "fp32", "scale": "fp32"}
    for kernel in (kernels.fold, kernels.differentiate):
        signature = {name: types.get(name, "*fp32") for name in kernel.arg_names}
        source = ASTSource(kernel, signature, {n: fixed[n] for n in signature if n in fixed})
        assert triton.compile(source, GPUTarget("cuda", capability, 32), OPTIONS).asm["cubin"]


@pytest.mark.parametrize("name", ["blocked topk", "blocked sort"])
def test_the_blocked_routes_put_the_lowest_id_first(name):
    inputs = generate_inputs(Case(900, 2, 9, 0, "bfloat16"), "cpu")
    ids, _, _ = run_route(name, inputs.hidden, inputs.head, inputs.token_ids, 200)
    expected = inputs.head.logits(inputs.hidden).sort(descending=True, stable=True).indices
    assert torch.equal(ids[:, 1:].long(), expected[:, :200])


def test_routes():
    assert [route("meta", 1000, k) for k in (32, 33, 251)] == [
        "triton",
        "blocked topk",
        "blocked sort",
    ]


@pytest.mark.gpu
@pytest.mark.parametrize("k", [0, 20, 1000, -1])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_full_size_on_a_card(k, dtype):
    from lpbench.measuring.worker.hardware.cuda import set_precision

    set_precision()
    inputs = generate_inputs(Case(151936, 1536, 300, k, dtype), "cuda:0")
    assert_equivalent(VARIANTS["fused"], inputs.hidden, inputs.head, inputs.token_ids, k)


@pytest.mark.gpu
def test_a_weight_of_more_than_two_billion_values():
    weight = torch.zeros(270_000, 8192, dtype=torch.bfloat16, device="cuda")
    weight[-1, 0] = 4
    tokens = torch.tensor([269_999], device="cuda")
    ids, _, ranks = VARIANTS["fused"](torch.ones_like(weight[:1]), Head(weight), tokens, 1)
    assert (ids.tolist(), ranks.tolist()) == ([[269_999, 269_999]], [1])
