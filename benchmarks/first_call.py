"""What the first call of `fused` in a process costs, beside later ones.

    python benchmarks/first_call.py

Set NUMBA_CACHE_DIR to a new folder and run it twice: with no compiled code, and then with it.
"""

import time

import torch

import lpbench

VOCAB, HIDDEN = 151_936, 1536


def main() -> None:
    torch.set_num_threads(2)
    torch.manual_seed(0)
    head = lpbench.Head(torch.randn(VOCAB, HIDDEN) / HIDDEN**0.5)
    hidden, token_ids = torch.randn(16, HIDDEN), torch.randint(VOCAB, (16,))
    for call in ("first", "second", "third"):
        start = time.perf_counter()
        lpbench.prompt_logprobs(hidden, head, token_ids, k=20, variant="fused")
        print(f"{call} call: {time.perf_counter() - start:.2f} s")


if __name__ == "__main__":
    main()
