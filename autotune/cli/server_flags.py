"""The flags of `model`, `compare` and `bench` that say how a model is served, in our spelling and the engines'."""

import inspect
import json
from dataclasses import dataclass
from typing import Annotated

from typer import Argument, Option

from autotune.attention.problem import MOST_QUERIES
from autotune.cli.options import parameters_of
from autotune.errors import InputError, printable
from autotune.models.split import Sizes
from autotune.registry import OPERATIONS

SPLIT = ("tp", "dp", "ep", "enable_expert_parallel", "redundant_experts")


@dataclass(frozen=True)
class _Flags:
    model: Annotated[str, Argument(metavar="PATH_OR_HUB_ID", help="Only its config files are read.")]
    queries: Annotated[
        int | None,
        Option("--queries", "--speculative-num-draft-tokens", help="Of a request in a speculative decode step."),
    ] = None
    num_speculative_tokens: Annotated[int | None, Option(help="The same as --queries, less one.")] = None
    speculative_config: Annotated[str | None, Option(metavar="JSON", help="vLLM's, in place of --queries.")] = None
    max_tokens: Annotated[
        int | None,
        Option("--max-tokens", "--max-num-batched-tokens", "--chunked-prefill-size", help="The most in one step."),
    ] = None
    max_requests: Annotated[
        int | None, Option("--max-requests", "--max-num-seqs", "--max-running-requests", help="The most in one step.")
    ] = None


def parameters(names: tuple[str, ...] | None = None) -> list[inspect.Parameter]:
    """These flags, and all or some of the operations' own. Where several have one, the first one's help is shown."""
    ours = {each.name: each for each in parameters_of(_Flags)}
    for operation in OPERATIONS.values():
        for each in parameters_of(operation.flags, operation.model_flags):
            if names is None or each.name in names:
                ours.setdefault(each.name, each)
    return list(ours.values())


def _drafts(text: str) -> int:
    try:
        count = json.loads(text)["num_speculative_tokens"]
    except (ValueError, TypeError, KeyError, RecursionError):
        count = None
    if type(count) is not int:
        raise InputError(
            f"--speculative-config {printable(text, 80)} does not give num_speculative_tokens. Use, for example, "
            """'{"method": "mtp", "num_speculative_tokens": 3}'."""
        )
    return count


def settled(given: Sizes) -> Sizes:
    """With the queries and the cache's type in our spelling."""
    drafts = [given[name] for name in ("num_speculative_tokens",) if name in given]
    drafts += [_drafts(given["speculative_config"])] if "speculative_config" in given else []
    counts = {count + 1 for count in drafts} | ({given["queries"]} if "queries" in given else set())
    if len(counts) > 1 or not all(0 < count <= MOST_QUERIES for count in counts):
        raise InputError(
            f"The flags give {' and '.join(map(printable, sorted(counts)))} queries for a request. Give one number, "
            f"from 1 to {MOST_QUERIES}: a request's own token, and its speculative ones."
        )
    return OPERATIONS["decode"].read_flags({**given, **({"queries": counts.pop()} if counts else {})})
