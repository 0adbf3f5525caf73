"""What autotune costs the host: a warm lookup, and `autotune --help`."""

import subprocess
import sys
import timeit
from statistics import median

import autotune


def main() -> None:
    problem, lookup = autotune.MoEProblem(dtype="fp8"), autotune.lookup
    print(f"served at 64 tokens: {lookup(problem, 64)}")
    seconds = median(timeit.repeat(lambda: lookup(problem, 64), number=100_000, repeat=7))
    print(f"warm lookup: {seconds * 10:.2f} us")
    command = [sys.executable, "-m", "autotune", "--help"]
    seconds = median(timeit.repeat(lambda: subprocess.check_output(command), number=1, repeat=9))
    print(f"autotune --help: {seconds:.3f} s")


if __name__ == "__main__":
    main()
