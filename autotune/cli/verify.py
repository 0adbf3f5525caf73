"""`autotune verify`."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from autotune.cli.options import engine_named, given
from autotune.errors import AutotuneError, InputError
from autotune.parsing import parse_sizes
from autotune.registry import OPERATIONS
from autotune.store.files import user_path

if TYPE_CHECKING:
    from autotune.search.verify import Verdict


def _row(verdict: "Verdict") -> dict[str, Any]:
    timing, default, failure = verdict.timing, verdict.default, verdict.failure
    fault = f"{failure.status.replace('_', ' ')}: {failure.cause}" if failure else None
    return {
        "bucket": verdict.bucket,
        "launches": verdict.launches,
        "correct": failure is None if verdict.launches else None,
        "default_us": default and round(default.time_us, 1),
        "time_us": timing and round(timing.time_us, 1),
        "spread_us": timing and round(timing.spread_us, 1),
        "gain": round(default.time_us / timing.time_us, 2) if timing and default else None,
        "fault": fault or ("slower than the default" if verdict.is_slower else None),
    }


def _markdown(rows: Sequence[dict[str, Any]]) -> str:
    def cell(value: object) -> str:
        text = "" if value is None else ("yes" if value else "no") if isinstance(value, bool) else str(value)
        return " ".join(text.split()).replace("|", "\\|")

    lines = [[name.replace("_", " ") for name in rows[0]], ["---"] * len(rows[0])]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines + [list(map(cell, row.values())) for row in rows])


def verify(
    file: Annotated[Path, Argument(metavar="FILE", help="A config file: ours, vLLM's or SGLang's, from any GPU.")],
    static: Annotated[bool, Option("--static", help="Check name, keys and shared memory. Needs no GPU.")] = False,
    model: Annotated[str | None, Option(metavar="PATH_OR_HUB_ID", help="For what an engine's name lacks.")] = None,
    hidden: Annotated[int | None, Option(help="The experts' input width, without --model.")] = None,
    topk: Annotated[int | None, Option(help="Experts for each token, without --model.")] = None,
    group_size: Annotated[int | None, Option(help="Integer weights under one scale.  [default: 128 for int4]")] = None,
    activation: Annotated[
        str | None, Option(help="Check with this activation.  [default: the file's, or silu]")
    ] = None,
    routing: Annotated[str | None, Option(help="The load to time, as for `autotune moe`.")] = None,
    engine: Annotated[str | None, Option(help="vllm or sglang, where the name does not tell.")] = None,
    batch_sizes: Annotated[str | None, Option(metavar="1,8,64", help="Check only these buckets.")] = None,
    device: Annotated[str, Option(help="auto, cuda, cuda:N, or cpu for the interpreter.")] = "auto",
    device_name: Annotated[str | None, Option(metavar="NAME", help="With --static: not the file's GPU.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Is this config correct here, and what does it gain? Exits with 1 if a bucket is broken or clearly slower."""
    import triton

    from autotune import device as devices
    from autotune.cli.config_files import open_file, static_faults
    from autotune.models.files import read_model

    opened = open_file(user_path(file), engine_named(engine))
    typed = given(activation=activation, hidden=hidden, topk=topk, group_size=group_size, routing=routing)
    sizes = OPERATIONS["moe"].read_flags(typed)
    asked = None if batch_sizes is None else parse_sizes("--batch-sizes", batch_sizes, "1,8,64")
    configs = opened.served(asked)
    if static:
        name = device_name or opened.device_name
        where = f"not run, for {name}" + ("" if devices.is_known(name) else ", whose shared memory we do not know")
        rows = [
            {"bucket": bucket, "estimated_shared_bytes": needed, "fault": fault}
            for bucket, (needed, fault) in static_faults(opened, asked or list(opened.configs), name).items()
        ]
    else:
        from autotune.search.plan import require_plausible
        from autotune.search.verify import verify as verify_configs
        from autotune.workers.runner import LocalRunner, Timeouts
        from autotune.workers.spawning import spare_cores

        here = devices.select(device)
        if device_name is not None or (here.is_interpreter and device == "auto" and opened.device_name != here.name):
            raise InputError("A config is run on this machine's GPU, if it has one. For any other, add --static.")
        target = opened.target(None if model is None else read_model(model), sizes)
        require_plausible(target, max(configs))
        if refusal := target.refusal(here) or target.unready(here):
            raise InputError(refusal)
        print(f"Verifying {len(configs)} buckets on {here.name}", file=sys.stderr)
        with LocalRunner(target, here, max(configs), 0, min(spare_cores(), 2 * len(configs)), Timeouts()) as runner:
            verdicts = verify_configs(target, configs, here, runner)
        where = f"run on {here.name} with Triton {triton.__version__}, {target.kernel_name or 'our kernel'}"
        rows = [_row(verdict) for verdict in verdicts]
    if as_json:
        print(json.dumps({"file": file.name, "kernel": opened.kernel, "where": where, "buckets": rows}, indent=2))
    else:
        print(f"`{file.name}`, for {opened.kernel}; {where}\n\n{_markdown(rows)}")
    if bad := [row for row in rows if row["fault"]]:
        raise AutotuneError(
            f"The file fails at {', '.join(str(row['bucket']) for row in bad)} ({bad[0]['fault']}). Do not use "
            "it here: tune on this GPU instead."
        )
