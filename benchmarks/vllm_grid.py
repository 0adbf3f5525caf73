"""Races the file of `autotune moe --engine vllm` with the best of a recorded full grid, and with what vLLM serves.

python benchmarks/vllm_grid.py SHAPE DIR [--best DIR] [--csv FILE]
"""

import argparse
import json
from pathlib import Path

from racing import Row, announce, print_ratio, times, write_csv
from shapes import MOE_SHAPES, SWEEPS

import autotune
from autotune import device as devices
from autotune.engines import files
from autotune.engines.config import to_entries
from autotune.measure.results import Race
from autotune.search.history import History
from autotune.search.replay import Sweep
from autotune.search.runner import LocalRunner, Timeouts, spare_cores
from autotune.search.verify import build_all

LEADERS = 4  # of the grid, in each bucket; its own times are too short to tell them apart


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=[path.stem for path in SWEEPS.glob("*.parquet")])
    parser.add_argument("tuned", type=Path, metavar="DIR", help="holds the tuned file")
    parser.add_argument("--best", type=Path, metavar="DIR", help="gets the grid's winners, for moe_layer.py")
    parser.add_argument("--csv", type=Path)
    flags, device = parser.parse_args(), devices.select("cuda")
    problem = autotune.VllmProblem(**vars(MOE_SHAPES[flags.shape]))
    sweep = Sweep.read(SWEEPS / f"{flags.shape}.parquet")
    grid = History(sweep.buckets)
    for outcome in sweep.outcomes.values():
        grid.add(outcome)
    rows: list[Row] = []
    with LocalRunner(autotune.EngineTarget(problem), device, 4096, 1234, spare_cores(), Timeouts()) as runner:
        announce(device, f"vLLM {problem.version()}; {flags.shape}")
        name, best = files.paths(problem, device.name)[0], {}
        tuned, served = files.read(flags.tuned / name, "vllm"), problem.adapter().served_configs(problem, sweep.buckets)
        entrants = {each: [tuned[each], served[each], *grid.best(each, LEADERS)] for each in sweep.buckets}
        build_all(runner, [(tokens, config) for tokens, configs in entrants.items() for config in configs])
        for tokens, configs in entrants.items():
            race = runner.race(tokens, list(dict.fromkeys(configs)))
            assert isinstance(race, Race), race
            best[tokens] = min(grid.best(tokens, LEADERS), key=lambda config, race=race: race.timings[config].time_us)
            rows.append({"shape": flags.shape, "tokens": tokens})
            for label, config in (("ours", tuned[tokens]), ("grid", best[tokens]), ("served", served[tokens])):
                timing = race.timings[config]
                rows[-1] |= {f"{label}_us": timing.time_us, f"{label}_spread_us": timing.spread_us}
            print(f"{tokens:5}  {times(rows[-1])}", flush=True)
    print_ratio(rows, "the grid's best", "grid")
    print_ratio(rows, "what vLLM served", "served")
    write_csv(flags.csv, rows)
    if flags.best is not None:
        flags.best.mkdir(parents=True, exist_ok=True)
        (flags.best / name).write_text(json.dumps({tokens: to_entries(config)[0] for tokens, config in best.items()}))


if __name__ == "__main__":
    main()
