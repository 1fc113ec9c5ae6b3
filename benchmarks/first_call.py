"""What the first call of `fused` in a process costs, beside later ones.

    python benchmarks/first_call.py

Run it twice, since the first run may have to fill the cache of compiled code.
"""

import time

import torch

import lpbench

VOCAB, HIDDEN = 151_936, 1536


def main() -> None:
    torch.set_num_threads(2)
    torch.manual_seed(0)
    head = lpbench.Head(torch.randn(VOCAB, HIDDEN) / HIDDEN**0.5)
    hidden, token_ids = torch.randn(1, HIDDEN), torch.randint(VOCAB, (1,))
    for call in ("first", "second", "third"):
        start = time.perf_counter()
        lpbench.prompt_logprobs(hidden, head, token_ids, k=20, variant="fused")
        print(f"{call} call: {time.perf_counter() - start:.2f} s")


if __name__ == "__main__":
    main()
