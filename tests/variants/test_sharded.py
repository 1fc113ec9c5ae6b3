"""The public functions on a sharded head, in real processes under torchrun."""

import re

import pytest
import torch

from lpbench import Head
from tests.support import ROOT, finish, free_port, python, write

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def torchrun(nodes, ranks, script, **more):
    layout = f"--nnodes={nodes}", f"--nproc-per-node={ranks}"
    meeting = "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    run = "-m", "torch.distributed.run", *layout, *meeting
    started = [python(*run, f"--node-rank={n}", script, env=LOOPBACK | more) for n in range(nodes)]
    ended = [*map(finish, started)]
    assert not any(each.code for each in ended), "\n".join(each.err for each in ended)
    return [each.out for each in ended]


def on_ranks(nodes, ranks, **more):
    said = torchrun(nodes, ranks, ROOT / "tests/variants/on_ranks.py", **more)
    assert "".join(said).count("passed") == nodes * ranks


@pytest.mark.slow
@pytest.mark.parametrize(("nodes", "ranks"), [(1, 2), (1, 3), (1, 4), (2, 1)])
def test_results_gradients_and_errors_on_every_rank(nodes, ranks):
    on_ranks(nodes, ranks)


@pytest.mark.slow
def test_the_example_in_the_docs_runs():
    source = re.search(r"(?s)```python\n(.*?)```", (ROOT / "docs/sharding.md").read_text())[1]
    (out,) = torchrun(1, 2, write("score.py", source))
    assert out.count("tensor(") == 2


@pytest.mark.slow
def test_the_triton_kernels_on_shards():
    pytest.importorskip("triton")
    on_ranks(1, 2, TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")


@pytest.mark.parametrize(
    ("given", "words"),
    [({"group": "tp"}, "give a process group"), ({"vocab_start": 4}, "give the group too")],
)
def test_a_head_needs_a_real_group_to_be_a_shard(given, words):
    with pytest.raises(ValueError, match=words):
        Head(torch.ones(4, 2), **given)
