"""Run a command beside a process that takes a core on and off, for 0.2 to 2 s at a time.

python benchmarks/busy_neighbour.py lpbench calibrate calibration --gates 20 --planted 0
"""

import random
import subprocess
import sys
import time


def main(command: list[str]) -> int:
    chance = random.Random(0)
    with subprocess.Popen(command) as process:
        while process.poll() is None:
            until = time.monotonic() + chance.uniform(0.2, 2)
            while time.monotonic() < until:
                pass
            time.sleep(chance.uniform(0.2, 2))
    return process.returncode


if __name__ == "__main__":
    raise SystemExit(main(sys.argv[1:]))
