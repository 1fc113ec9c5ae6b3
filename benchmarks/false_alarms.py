"""Gate the memory of unchanged code many times, and count the gates that do not pass.

    python benchmarks/false_alarms.py [GATES]

Each gate is one case of the starter suite. The last one adds 200 MiB through malloc, and must fail.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

ROWS = {128: 30, 256: 24, 512: 20, 1024: 14, 2048: 8, 4096: 4}  # and their shares of the gates
KINDS = ("example",) * 7 + ("fused",) * 2 + ("compiled",)
COMPILED = """
import torch, logprobs_example

score = torch.compile(logprobs_example.logprobs, dynamic=False)

def logprobs(hidden, head, token_ids, k, chunk_rows):
    chunks = zip(hidden.split(chunk_rows), token_ids.split(chunk_rows))
    return [torch.cat(x) for x in zip(*(score(h, head, t, k, chunk_rows) for h, t in chunks))]
"""
MALLOC = """
import ctypes

libc, plain = ctypes.CDLL(None), logprobs
libc.malloc.restype = ctypes.c_void_p

def logprobs(*inputs, **options):
    block = ctypes.c_void_p(ctypes.memset(libc.malloc(200 * 2**20), 1, 200 * 2**20))
    results = plain(*inputs, **options)
    libc.free(block)
    return results
"""
LPBENCH = (sys.executable, "-m", "lpbench")
GATE = (*LPBENCH, "gate", "--against", "HEAD", "--metrics", "memory")


def run(root: Path, *command: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, cwd=root, capture_output=True, text=True)


def commit_suite(root: Path, kind: str, rows: int, chunk: int, k: int) -> None:
    use = f"{'logprobs_example' if kind == 'example' else kind}.py:logprobs"
    entry = "" if kind == "fused" else f'use = "{use}", options = {{ chunk_rows = {chunk} }}'
    grid = f"vocab = 32000\nhidden = 128\nrows = {rows}\nk = {k}"
    suite = f"threads = 2\n[variants]\n{kind} = {{ {entry} }}\n[[grid]]\n{grid}\n"
    (root / "lpbench.toml").write_text(suite)
    run(root, "git", "add", "-A")
    run(root, "git", "-c", "user.name=lpbench", "-c", "user.email=", "commit", "-m", "A case")


def main(root: Path, gates: int) -> int:
    run(root, "git", "init")
    run(root, *LPBENCH, "init")
    (root / "compiled.py").write_text(COMPILED)
    chance, alarms = random.Random(0), 0
    peaks: defaultdict[object, set[tuple[int, int]]] = defaultdict(set)
    for number, rows in enumerate(chance.choices(list(ROWS), list(ROWS.values()), k=gates)):
        kind = KINDS[number % len(KINDS)]
        case = kind, rows, 2 ** chance.randint(4, 10) * (kind != "fused"), chance.choice([0, 20])
        commit_suite(root, *case)
        done = run(root, *GATE)
        alarms += done.returncode != 0
        sides = [
            json.loads(path.read_text())["measurements"][0]
            for path in (root / "results/runs").glob("*.json")
        ]
        peaks[case] |= {(each["peak_bytes"], each["retained_bytes"]) for each in sides}
        resident = [round(each["peak_rss_bytes"] / 2**20, 1) for each in sides]
        print(case, f"exit {done.returncode}, resident MiB {resident}", flush=True)
        print(done.stdout + done.stderr if done.returncode else "", end="")
    unsteady = [case for case, found in peaks.items() if len(found) > 1]
    commit_suite(root, "example", 1024, 32, 20)
    with (root / "logprobs_example.py").open("a") as file:
        file.write(MALLOC)
    code = run(root, *GATE).returncode
    print(f"{alarms} false alarms in {gates} gates; peaks that did not repeat: {unsteady}")
    print(f"200 MiB more through malloc: exit {code}")
    return int(bool(alarms or unsteady or code != 1))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gates", type=int, nargs="?", default=100)
    gates = parser.parse_args().gates
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(Path(folder), gates))
