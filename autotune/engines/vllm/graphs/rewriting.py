"""Our pass over each piece of a compiled model. The hooks add the rewrites that it runs."""

from collections.abc import Callable
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

import wrapt
from torch import fx
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._inductor.pattern_matcher import stable_topological_sort
from vllm.compilation.backends import VllmBackend
from vllm.compilation.passes.inductor_pass import get_pass_context

from autotune import device as devices
from autotune.engines import status
from autotune.engines.fallback import falling_back, require_none
from autotune.engines.plugin import Plugin
from autotune.engines.vllm import registries
from autotune.engines.vllm.graphs.offers import offers_in
from autotune.engines.vllm.graphs.running import run_for
from autotune.problem import Problem
from autotune.store import choices, folders

_KEY = "post_grad_custom_pre_pass"  # Inductor runs it before vLLM's own passes.
# The first three take the norms before them. Each other norm then stands alone.
_ORDER = ("linear", "rope", "quantisation", "norm")


@dataclass(frozen=True)
class Piece:
    """The part of a model between two of its attention layers, for a range of token counts."""

    graph: fx.Graph
    first: int
    last: int
    plugin: Plugin

    def is_ours(self, problem: Problem, default: str, kind: str | None = None) -> bool:
        if self.last > problem.most_useful:
            return False
        choice = self.plugin.choice(problem, default)
        if None in choice.verdicts(self.last):
            choice.announce(self.last)
        return choice.takes(self.first, self.last, kind)


Rewrite = Callable[[Piece], None]
_rewrites: dict[str, tuple[Plugin, Rewrite]] = {}
_keys: dict[str, str] = {}  # by operation: a digest of all that its rewrite decides by


class _Pass(CustomGraphPass):
    def __call__(self, graph: fx.Graph) -> None:
        tokens = get_pass_context().compile_range
        for op in filter(_rewrites.__contains__, _ORDER):
            plugin, rewrite = _rewrites[op]
            with falling_back(f"A compiled layer's {op}", "vLLM"):
                rewrite(Piece(graph, tokens.start, tokens.end, plugin))
            for offer in offers_in(graph, op):
                offer.settle(offer.theirs)
            stable_topological_sort(graph)
            graph.eliminate_dead_code()
        # A start from vLLM's compile cache skips this pass, so a strict server must leave no graph with a gap there.
        status.require_no_gaps()

    def uuid(self) -> str:
        return f"{get_pass_context().compile_range} {sorted(_keys.items())}"


def _configure(configure: Callable[[], None], backend: Any, args: Any, named: Any) -> None:
    configure()
    if _rewrites:
        backend.inductor_config.setdefault(_KEY, _Pass())


wrapt.wrap_function_wrapper(VllmBackend, "configure_post_pass", _configure)


def _digest(plugin: Plugin, op: str) -> str:
    """A compiled graph holds for our code, and for the comparisons and configs that are stored now."""
    name = f"{op},*device={folders.device_slug(devices.select().name)}.json"
    places = (each for folder in folders.search_path() for each in (folder, choices.folder_of("vllm", folder)))
    stored = (path for place in places for path in sorted(place.glob(name)) if path.is_file())
    code = sorted(Path(__file__).parents[1].rglob("*.py"))
    digest = get_hash_for_files(tuple(map(str, (*code, *stored))))
    settings = op in plugin.switch.forced, status.is_on(status.STRICT)
    return sha256(digest + str(settings).encode()).hexdigest()


def is_compiled(config: Any, model: Any) -> bool:
    """Some families are never compiled, whatever the server's settings are."""
    compilation = config.compilation_config
    is_traced = any(not getattr(each, "do_not_compile", True) for each in model.modules())
    return is_traced and compilation.mode.name == "VLLM_COMPILE" and compilation.backend == "inductor"


def add_rewrite(plugin: Plugin, config: Any, op: str, rewrite: Rewrite, name: str | None = None) -> None:
    """Call this before the model is traced. Only then may a layer make offers for this operation.

    An operation's second rewrite has a `name` of its own.
    """
    has_other = _KEY in config.compilation_config.inductor_compile_config
    require_none({f"the server has a {_KEY} of its own": has_other})
    name = name or op
    _keys[name] = _digest(plugin, op)
    registries.compile_apart(plugin, name, _keys[name])
    _rewrites[name] = plugin, rewrite
    run_for(plugin, config.scheduler_config.max_num_batched_tokens)


def add_range(config: Any, last: int) -> None:
    """Has vLLM compile the steps of up to so many tokens apart from the larger ones."""
    ends = config.compilation_config.compile_ranges_endpoints
    if 1 < last < max(ends) and last not in ends:
        config.compilation_config.compile_ranges_endpoints = sorted([*ends, last])


def withdraw(op: str) -> None:
    """Keeps vLLM's own kernels for an operation that was to be rewritten. Its offers are still taken out."""
    if op in _rewrites:
        _rewrites[op] = _rewrites[op][0], lambda piece: None
        _keys[op] = ""
