"""Times the file of `autotune moe --engine vllm` beside the best of a recorded full grid, and what vLLM serves.

python benchmarks/vllm_grid.py SHAPE DIR [--csv FILE]
"""

import argparse
from pathlib import Path

from shapes import MOE_SHAPES, grid_leaders
from timing import Row, announce, print_ratio, times, write_csv

import autotune
from autotune import device as devices
from autotune.engines.tuned import files
from autotune.measure.results import HeadToHead
from autotune.search.verify import build_all
from autotune.workers.runner import LocalRunner, Timeouts
from autotune.workers.spawning import spare_cores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=MOE_SHAPES)
    parser.add_argument("tuned", type=Path, metavar="DIR", help="holds the tuned file")
    parser.add_argument("--csv", type=Path)
    flags, device = parser.parse_args(), devices.select("cuda")
    problem = autotune.VllmProblem(**vars(MOE_SHAPES[flags.shape]))
    leaders = grid_leaders(flags.shape)
    rows: list[Row] = []
    with LocalRunner(autotune.EngineTarget(problem), device, 4096, 1234, spare_cores(), Timeouts()) as runner:
        announce(device, f"vLLM {problem.version()}; {flags.shape}")
        tuned = files.read_configs(flags.tuned / problem.file_paths(device.name)[0], type(problem))
        served = problem.adapter().served_configs(problem, list(leaders))
        entrants = {each: [tuned[each], served[each], *leaders[each]] for each in leaders}
        build_all(runner, [(tokens, config) for tokens, configs in entrants.items() for config in configs])
        for tokens, configs in entrants.items():
            result = runner.head_to_head(tokens, list(dict.fromkeys(configs)))
            assert isinstance(result, HeadToHead), result
            best = min(leaders[tokens], key=lambda config, result=result: result.timings[config].time_us)
            rows.append({"shape": flags.shape, "tokens": tokens})
            for label, config in (("ours", tuned[tokens]), ("grid", best), ("served", served[tokens])):
                timing = result.timings[config]
                rows[-1] |= {f"{label}_us": timing.time_us, f"{label}_spread_us": timing.spread_us}
            print(f"{tokens:5}  {times(rows[-1])}", flush=True)
    print_ratio(rows, "the grid's best", "grid")
    print_ratio(rows, "what vLLM served", "served")
    write_csv(flags.csv, rows)


if __name__ == "__main__":
    main()
