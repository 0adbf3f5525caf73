"""Checks that an engine still has what a plugin uses. Most of its releases change none of that."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from pkgutil import resolve_name

from autotune.errors import summary


@dataclass(frozen=True)
class Need:
    name: str  # "module:Class.member"
    parameters: str | None = None  # of a function that we wrap: exactly these, since one that we ignored might matter
    members: str = ""  # of a class: at least these


def _fault(need: Need) -> str | None:
    found = resolve_name(need.name)
    if need.parameters is not None:
        taken = [name for name in inspect.signature(found).parameters if name != "self"]
        if taken != need.parameters.split():
            return f"now takes ({', '.join(taken)})"
    lacking = [name for name in need.members.split() if not (hasattr(found, name) or name in _fields(found))]
    return f"has no {lacking[0]}" if lacking else None


def _fields(cls: type) -> set[str]:
    return {name for base in inspect.getmro(cls) for name in inspect.get_annotations(base)}


def first_changed(needs: Sequence[Need]) -> str | None:
    """Returns a clause that names the first interface that has changed, or an installed module that cannot load."""
    for need in needs:
        try:
            fault = _fault(need)
        except (ImportError, AttributeError) as error:
            module = need.name.partition(":")[0]
            if isinstance(error, ImportError) and not f"{module}.".startswith(f"{error.name}."):
                return f"{module} cannot be imported ({summary(error)})"
            fault = f"cannot be found ({summary(error)})"
        if fault:
            return f"an interface that the plugin needs has changed: {need.name.replace(':', '.')} {fault}"
    return None
