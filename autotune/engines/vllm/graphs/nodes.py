"""Reads and adds nodes in one of Inductor's graphs, before its own passes have run."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx
from torch._guards import detect_fake_mode
from torch._higher_order_ops.auto_functionalize import auto_functionalized, auto_functionalized_v2

aten = torch.ops.aten
_RESHAPES = (aten.reshape, aten.view, aten._unsafe_view, aten.unsqueeze, aten.squeeze, aten.alias, aten.detach)
_SLICES = (aten.slice, aten.split_with_sizes, aten.split, operator.getitem)
_PRODUCTS = (aten.mm, aten.addmm)
_WRAPPERS = (auto_functionalized, auto_functionalized_v2)  # of an op that writes to an argument
_COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter")


def is_call(node: Any, *ops: Any) -> bool:
    return isinstance(node, fx.Node) and getattr(node.target, "overloadpacket", node.target) in ops


def value_of(arguments: Any) -> Any:
    """Returns the fake tensors that stand for these nodes."""
    return fx.map_arg(arguments, lambda node: node.meta["val"])


def unshaped(node: Any) -> Any:
    """Returns the node of which this is only another shape."""
    while is_call(node, *_RESHAPES):
        node = node.args[0]
    return node


def consumers(node: fx.Node) -> Iterator[fx.Node]:
    """Yields the nodes that read this one's values, in any shape."""
    for user in node.users:
        if is_call(user, *_RESHAPES):
            yield from consumers(user)
        elif not is_call(user, aten.sym_size, aten.new_empty, aten.empty_like):
            yield user


def is_opaque(node: fx.Node) -> bool:
    """Tells whether Inductor fuses nothing with this node. vLLM fuses a collective with the norm after it."""
    if node.op in ("placeholder", "output") or is_call(node, *_PRODUCTS):
        return True
    op = node.args[0] if is_call(node, *_WRAPPERS) else node.target
    is_collective = any(name in str(op) for name in _COLLECTIVES)
    return getattr(op, "namespace", None) in ("vllm", "autotune") and not is_collective


def is_in_memory(node: Any) -> bool:
    """Tells whether a tensor is written whatever reads it. Taking its reader then undoes no fusion."""
    while is_call(node, *_RESHAPES, *_SLICES):
        node = node.args[0]
    return is_opaque(node)


def item_of(node: fx.Node, index: int) -> fx.Node | None:
    """Returns the node for one of a call's results, if that is used."""
    return next((user for user in node.users if is_call(user, operator.getitem) and user.args[1] == index), None)


def add_call(near: fx.Node, op: Callable[..., Any], *args: Any) -> fx.Node:
    """The pass sorts the graph at its end, so the arguments may still lie after `near`."""
    with near.graph.inserting_before(near):
        node = near.graph.call_function(op, args)
    values = value_of(args)
    with detect_fake_mode(values):  # type: ignore[union-attr]
        node.meta["val"] = op(*values)
    return node


def add_results(near: fx.Node, op: Callable[..., Any], *args: Any) -> list[fx.Node]:
    call = add_call(near, op, *args)
    return [add_call(near, operator.getitem, call, at) for at in range(len(call.meta["val"]))]


def as_rows(near: fx.Node, node: fx.Node, *shape: int) -> fx.Node:
    """Returns the node with this shape for each token."""
    is_so = tuple(value_of(node).shape[1:]) == shape
    return node if is_so else add_call(near, aten.reshape.default, node, [-1, *shape])


def replace(old: fx.Node | None, new: fx.Node) -> None:
    if old is not None:
        old.replace_all_uses_with(as_rows(old, new, *value_of(old).shape[1:]))
