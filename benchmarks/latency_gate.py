"""Gate changes whose effect on latency is known, each against a real git base, and count.

    python benchmarks/latency_gate.py LOG [TRIAL[=GATES] ...]

Each gate adds a line to LOG, and a later call goes on from there. `trl` needs TRL installed.
"""

import argparse
import importlib.util
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CASES = [(v, rows, k) for v in (16000, 24000) for rows in (32, 48) for k in (0, 20, 200)]
STRETCH = """
    until = time.perf_counter() + (time.perf_counter() - start) * {}
    while time.perf_counter() < until:
        pass
    return outputs
"""
VARIANT = """
import ctypes, json, os, pathlib, time
from lpbench.variants import VARIANTS

HERE = pathlib.Path(__file__).parent
DATA = json.loads((HERE / "data.json").read_text())
NATIVE = ctypes.CDLL(str(HERE / "native.so"))
os.environ["SLOW_CASE"] = "{setting}"

def logprobs(hidden, head, token_ids, k):
    start, case = time.perf_counter(), head.vocab + 1000 * len(hidden) + k
    outputs = VARIANTS["row_capped"](hidden, head, token_ids, k, chunk_rows=16)
    is_slow = case in (DATA, int(os.environ["SLOW_CASE"]), NATIVE.slow_case())
    share = 0.3 * is_slow + {edit}
""" + STRETCH.format("share")
TRL_ADAPTER = """
from trl.trainer.utils import selective_log_softmax

def logprobs(logits, token_ids, k):
    return selective_log_softmax(logits[None], token_ids[None])[0, :, None]
"""
TRL_SUITE = """
threads = 2
[variants]
trl = { use = "adapter.py:logprobs", takes = "logits", outputs = ["logprobs"] }
[[grid]]
vocab = [32000, 151936]
hidden = 64
rows = [64, 256]
k = 0
"""

Change = Callable[[int], None]  # makes the change for the gate of that number


def run(root: Path, *command: str) -> subprocess.CompletedProcess[str]:
    code = root if (root / "lpbench").is_dir() else ROOT
    environment = os.environ | {"PYTHONPATH": str(code)}
    return subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)


def edit(path: Path, old: str, new: str) -> None:
    assert old in path.read_text(), f"{path} no longer has {old!r}"
    path.write_text(path.read_text().replace(old, new))


def quick(is_slower: bool, root: Path) -> Change:
    for name in ("lpbench", "suites"):
        shutil.copytree(ROOT / name, root / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", ".gitignore"):
        shutil.copy(ROOT / name, root)
    grids = (ROOT / "suites/quick.toml").read_text().split("\n\n")
    (root / "lpbench.toml").write_text("\n\n".join(each for each in grids if "head =" not in each))
    path = root / "lpbench/variants/row_capped.py"

    def change(number: int) -> None:
        edit(path, "from torch import", f"import time  # gate {number}\nfrom torch import")
        edit(path, "    outputs = ", "    start = time.perf_counter()\n    outputs = ")
        edit(path, "\n    return outputs\n", STRETCH.format(0.1))

    return change if is_slower else lambda n: edit(path, "# Never bound", f"# {n}: never bound")


def twelve(limit: str, kind: str, root: Path) -> Change:
    def write(number: int | None) -> None:
        vocab, rows, k = CASES[(number or 0) % len(CASES)]
        case, made = vocab + 1000 * rows + k, "" if number is None else kind
        edits = {"all": "0.02", "one": f"0.1 * (case == {case})", "harmless": "0 * k"}
        text = VARIANT.format(setting=case * (made == "setting"), edit=edits.get(made, "0"))
        (root / "variant.py").write_text(text)
        (root / "data.json").write_text(str(case * (made == "data")))
        (root / "native.c").write_text(f"int slow_case() {{ return {case * (made == 'native')}; }}")
        run(root, "cc", "-shared", "-o", "native.so", "native.c").check_returncode()

    write(None)
    shutil.copy(ROOT / "suites/calibration.toml", suite := root / "lpbench.toml")
    edit(suite, "row_capped = { options = { chunk_rows = 16 } }", 'mine = "variant.py:logprobs"')
    suite.write_text(f'{suite.read_text()}\n[limits]\nlatency = "{limit}"\n')
    return write


def trl(root: Path) -> Change:
    spec = importlib.util.find_spec("trl")
    assert spec and spec.origin, "install trl first"
    shutil.copytree(Path(spec.origin).parent, root / "trl")
    (root / ".gitignore").write_text("__pycache__\n")
    (root / "adapter.py").write_text(TRL_ADAPTER)
    (root / "lpbench.toml").write_text(TRL_SUITE)
    old, new = "torch.gather(logits, dim=-1, index=index)", "logits.gather(-1, index)"
    return lambda _: edit(root / "trl/trainer/utils.py", old, new)


TRIALS: dict[str, tuple[int, Callable[[Path], Change]]] = {
    "quick-comment": (10, partial(quick, False)),
    "quick-slower": (10, partial(quick, True)),
    "all-2": (20, partial(twelve, "1%", "all")),
    "harmless-1": (20, partial(twelve, "1%", "harmless")),
    "one-10": (20, partial(twelve, "5%", "one")),
    "harmless-5": (40, partial(twelve, "5%", "harmless")),
    **{f"{way}-30": (10, partial(twelve, "5%", way)) for way in ("data", "setting", "native")},
    "trl": (5, trl),
}


def gate(root: Path, *flags: str) -> dict[str, object]:
    start = time.monotonic()
    done = run(root, sys.executable, "-m", "lpbench", "gate", "--against", "HEAD", "--json", *flags)
    assert done.stdout, done.stderr
    findings = json.loads(done.stdout)["findings"]
    latencies = [each for each in findings if each["metric"] == "latency"]
    regressed = [each for each in findings if each["verdict"] == "regressed"]
    return {
        "exit": done.returncode,
        "seconds": round(time.monotonic() - start),
        "inconclusive": sum(each["verdict"] == "inconclusive" for each in findings),
        "same code": sum(each["basis"] == "same code" for each in latencies),
        "blamed": Counter(f"{each['metric']} of {each['variant']}" for each in regressed),
        "cases": [(f["vocab"], f["rows"], f["k"]) for f in regressed if len(regressed) < 4],
    }


def trial(name: str, numbers: range, log: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        change = TRIALS[name][1](root)
        run(root, "git", "init")
        run(root, "git", "add", "-A")
        run(root, "git", "-c", "user.name=lpbench", "-c", "user.email=", "commit", "-m", "Base")
        gate(root, "--metrics", "output")  # to warm the caches
        for number in numbers:
            run(root, "git", "checkout", ".")
            change(number)
            line = json.dumps({"trial": name, "number": number} | gate(root))
            with log.open("a") as file:
                print(line, file=file)


def main(log: Path, asked: list[str]) -> None:
    def logged(name: str) -> list[dict[str, int]]:
        lines = log.read_text().splitlines() if log.exists() else []
        return [each for each in map(json.loads, lines) if each["trial"] == name]

    for name, _, count in (each.partition("=") for each in asked or TRIALS):
        if numbers := range(len(logged(name)), int(count or TRIALS[name][0])):
            trial(name, numbers, log)
        gates = logged(name)
        seconds = [each["seconds"] for each in gates]
        print(
            f"{name}: exit codes {dict(Counter(each['exit'] for each in gates))}, "
            f"{sum(each['inconclusive'] for each in gates)} inconclusive findings, "
            f"median {statistics.median(seconds):.0f} s, longest {max(seconds)} s",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path)
    parser.add_argument("asked", nargs="*", metavar="TRIAL[=GATES]", help=", ".join(TRIALS))
    main(**vars(parser.parse_args()))
