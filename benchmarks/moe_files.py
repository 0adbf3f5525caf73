"""Times config files of one MoE layer head to head, to compare the runs that made them. docs/benchmarks.md.

python benchmarks/moe_files.py FILE FILE ... [--csv FILE]
"""

import argparse
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import torch
from shapes import moe_draws
from timing import announce, head_to_head, times, write_csv

import autotune
from autotune import device as devices
from autotune.measure.timer import Timer
from autotune.store import schema
from autotune.target import Site


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="each is named after its folder")
    parser.add_argument("--csv", type=Path)
    flags, device, rows = parser.parse_args(), devices.select(), []
    files = {path.resolve().parent.name: schema.read(path) for path in flags.files}
    first, *others = files
    if len(files) < len(flags.files) or any(files[name].shape != files[first].shape for name in others):
        parser.error("the files must be for one shape, in folders with different names")
    problem = autotune.MoEProblem(**files[first].shape)
    target, site = autotune.MoETarget(problem), Site(device, torch.device(device.torch_name), seed=1234)
    timer = Timer(site.tensors)
    announce(device)
    for tokens in sorted(set(files[first].entries).intersection(*(files[name].entries for name in others))):
        draws = moe_draws(target, tokens, "uniform", site)
        layers = {
            name: partial(target.launch, config=problem.parse_config(file.entries[tokens].config), device=device)
            for name, file in files.items()
        }
        for layer in layers.values():
            layer(draws[0])
        rows.append({"tokens": tokens, **head_to_head(timer, layers, draws)})
        print(f"{tokens:5}  {times(rows[-1])}", flush=True)
        write_csv(flags.csv, rows)
    for name in others:
        ratios = [row[f"{name}_us"] / row[f"{first}_us"] for row in rows]
        print(f"{name} takes {geometric_mean(ratios):.4f}x the time of {first}: {min(ratios):.4f} to {max(ratios):.4f}")


if __name__ == "__main__":
    main()
