"""`autotune verify`."""

import json
import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from autotune.cli.options import Typed, engine_named, given
from autotune.engines.engine import Engine
from autotune.errors import AutotuneError, InputError
from autotune.models.files import Model, read_model
from autotune.moe.flags import MoEFlags
from autotune.parsing import parse_sizes
from autotune.store.files import user_path

if TYPE_CHECKING:
    from autotune.search.verify import BucketReport


def _row(verdict: "BucketReport") -> dict[str, Any]:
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
        "gain_over_served": round(verdict.served.time_us / timing.time_us, 2) if timing and verdict.served else None,
        "fault": fault or ("slower than the default" if verdict.is_slower else None),
    }


def _markdown(rows: Sequence[dict[str, Any]]) -> str:
    def cell(value: object) -> str:
        text = "" if value is None else ("yes" if value else "no") if isinstance(value, bool) else str(value)
        return " ".join(text.split()).replace("|", "\\|")

    lines = [[name.replace("_", " ") for name in rows[0]], ["---"] * len(rows[0])]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines + [list(map(cell, row.values())) for row in rows])


def _text(answer: dict[str, Any]) -> str:
    return f"`{answer['file']}`, for {answer['kernel']}; {answer['where']}\n\n{_markdown(answer['buckets'])}"


def _fault(answer: dict[str, Any]) -> str | None:
    bad = [row for row in answer["buckets"] if row["fault"]]
    return f"at {', '.join(str(next(iter(row.values()))) for row in bad)} ({bad[0]['fault']})" if bad else None


@dataclass(frozen=True)
class _Request:
    engine: Engine | None
    model_name: str | None
    typed: Typed
    sizes: Sequence[int] | None
    is_static: bool
    device: str
    device_name: str | None

    @cached_property
    def model(self) -> Model | None:
        """Read when the first file needs it, since it may come from the Hub."""
        return None if self.model_name is None else read_model(self.model_name)


def _verify(path: Path, request: _Request) -> dict[str, Any]:
    import triton

    from autotune import device as devices
    from autotune.audit.config_files import kernel_answer, open_file, static_faults

    if answer := kernel_answer(path):
        return answer
    opened = open_file(path, request.engine)
    MoEFlags(**request.typed).layer_fields()  # A wrong value is refused also where no kernel is run.
    configs = opened.served(request.sizes)
    if request.is_static:
        name = request.device_name or opened.device_name
        where = f"not run, for {name}" + ("" if devices.is_known(name) else ", whose shared memory we do not know")
        rows = [
            {"bucket": bucket, "estimated_shared_bytes": needed, "fault": fault}
            for bucket, (needed, fault) in static_faults(opened, request.sizes or list(opened.configs), name).items()
        ]
        return {"file": path.name, "kernel": opened.kernel, "where": where, "buckets": rows}

    from autotune.search.plan import require_plausible
    from autotune.search.verify import verify as verify_configs
    from autotune.workers.runner import LocalRunner, Timeouts
    from autotune.workers.spawning import spare_cores

    here = devices.select(request.device)
    lacks_gpu = here.is_interpreter and request.device == "auto" and opened.device_name != here.name
    if request.device_name is not None or lacks_gpu:
        raise InputError("A config is run on this machine's GPU, if it has one. For any other, add --static.")
    target = opened.target(request.model, request.typed)
    require_plausible(target, max(configs))
    if refusal := target.refusal(here) or target.unready(here):
        raise InputError(refusal)
    print(f"Verifying {len(configs)} buckets on {here.name}", file=sys.stderr)
    with LocalRunner(target, here, max(configs), 0, min(spare_cores(), 2 * len(configs)), Timeouts()) as runner:
        rows = [_row(verdict) for verdict in verify_configs(target, configs, here, runner, opened.kinds)]
    where = f"run on {here.name} with Triton {triton.__version__}, {target.kernel_name or 'our kernel'}"
    return {"file": path.name, "kernel": opened.kernel, "where": where, "buckets": rows}


@contextmanager
def _each_note_once() -> Iterator[None]:
    """A note on the model would else come again with each file."""
    from autotune.log import log

    said: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        if (message := record.getMessage()) in said:
            return False
        said.add(message)
        return True

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)


@_each_note_once()
def verify(
    file: Annotated[Path, Argument(metavar="FILE|DIR", help="Config files: ours, vLLM's or SGLang's, from any GPU.")],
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
    typed = given(activation=activation, hidden=hidden, topk=topk, group_size=group_size, routing=routing)
    asked = None if batch_sizes is None else parse_sizes("--batch-sizes", batch_sizes, "1,8,64")
    request = _Request(engine_named(engine), model, typed, asked, static, device, device_name)
    if not (path := user_path(file)).is_dir():
        answer = _verify(path, request)
        print(json.dumps(answer, indent=2) if as_json else _text(answer))
        if fault := _fault(answer):
            raise AutotuneError(f"The file fails {fault}. Do not use it here: tune on this GPU instead.")
        return
    from autotune.audit.config_files import files_in

    answers, faults = [], []
    for each in files_in(path):
        try:
            answers.append(answer := _verify(each, request))
            faults += [f"{each} fails {fault}." for fault in [_fault(answer)] if fault]
            print("" if as_json else f"{_text(answer)}\n\n", end="", flush=True)
        except InputError as error:
            answers.append({"file": each.name, "error": str(error)})
            faults.append(str(error) if str(each) in str(error) else f"{each}: {error}")
    print(
        json.dumps({"files": answers}, indent=2)
        if as_json
        else f"{len(answers) - len(faults)} of {len(answers)} files pass."
    )
    if faults:
        raise AutotuneError("\n".join(faults))
