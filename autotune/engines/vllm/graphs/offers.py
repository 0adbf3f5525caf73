"""Lets a traced layer offer our kernel beside vLLM's, so that the pass can keep either of them."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from autotune.engines.vllm.graphs.nodes import value_of


@torch.library.custom_op("autotune::offer", mutates_args=())
def _offer(theirs: list[Tensor], op: str, tensors: list[Tensor | None], settings: str) -> list[Tensor]:
    return [each.clone() for each in theirs]


_offer.register_fake(lambda theirs, *others: [torch.empty_like(each) for each in theirs])


def offer(theirs: list[Tensor], op: str, tensors: list[Tensor | None], settings: str) -> list[Tensor]:
    """Returns vLLM's results, and notes in the graph that our operation would give the same from these arguments."""
    return torch.ops.autotune.offer(theirs, op, tensors, settings)


class Offer(NamedTuple):
    node: Any

    @property
    def theirs(self) -> Sequence[fx.Node]:
        return self.node.args[0]

    @property
    def tensors(self) -> Sequence[Any]:
        return self.node.args[2]

    @property
    def settings(self) -> dict[str, Any]:
        return json.loads(self.node.args[3])

    def settle(self, results: Sequence[fx.Node]) -> None:
        """Makes these the results that the graph goes on with."""
        for item in list(self.node.users):
            result = results[item.args[1]]
            is_stand_in = value_of(result).shape[1:] != value_of(item).shape[1:]
            for user in item.replace_all_uses_with(result):
                if is_stand_in:  # Inductor would copy the result into the strides that the traced tensor had.
                    user.meta["eager_input_vals"] = value_of((user.args, user.kwargs))
            item.graph.erase_node(item)
        self.node.graph.erase_node(self.node)


def offers_in(graph: fx.Graph, op: str | None = None) -> list[Offer]:
    """Returns those for one operation, or all."""
    nodes: list[Any] = graph.find_nodes(op="call_function", target=torch.ops.autotune.offer.default)
    return [Offer(each) for each in nodes if op in (None, each.args[1])]
