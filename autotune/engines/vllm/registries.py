"""Enters vLLM through its own registries: that of pluggable layers, and that of attention back ends."""

from collections.abc import Iterable
from functools import cache
from hashlib import sha256
from pkgutil import resolve_name
from typing import Any

from vllm import envs
from vllm.model_executor.custom_op import PluggableLayer
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from autotune.engines.plugin import Plugin
from autotune.version import __version__

_original_paths: dict[str, str] = {}  # of the attention back ends that we extend, by name
_mixins: dict[tuple[str, str], tuple[type, Plugin]] = {}  # by a back end's name, and "impl" or "builder"


@cache
def _with_mixin(theirs: type, mixin: type, plugin: Plugin) -> type:
    """The subclass keeps vLLM's name, since vLLM logs some classes and tells others apart by their names."""
    return type(theirs.__name__, (mixin, theirs), {"autotune_plugin": plugin})


def extend_layer(theirs: type, mixin: type, plugin: Plugin) -> None:
    """Has vLLM build a subclass with this mixin wherever a model asks for exactly that class."""
    PluggableLayer.register_oot(_with_mixin(theirs, mixin, plugin), name=theirs.__name__)


def extend_backends(names: Iterable[str], part: str, mixin: type, plugin: Plugin) -> None:
    """Puts this mixin into the "impl" or the "builder" of each of these attention back ends that vLLM has.

    vLLM still chooses among them as it would. None is imported here, since most are for other GPUs.
    """
    for name in names:
        if name not in AttentionBackendEnum.__members__:
            continue
        _mixins[name, part] = mixin, plugin
        if name not in _original_paths:
            _original_paths[name] = AttentionBackendEnum[name].get_path()
            register_backend(AttentionBackendEnum[name], f"{__name__}.{name}")


def __getattr__(name: str) -> type:
    """Makes an extended back end when vLLM first asks for it by the path that was registered."""
    if name not in _original_paths:
        raise AttributeError(name)
    theirs: Any = resolve_name(":".join(_original_paths[name].rsplit(".", 1)))

    def extended(part: str) -> type:
        own = getattr(theirs, f"get_{part}_cls")()
        return _with_mixin(own, *_mixins[name, part]) if (name, part) in _mixins else own

    members = {
        "__module__": __name__,
        "__qualname__": name,
        "get_impl_cls": staticmethod(lambda: extended("impl")),
        "get_builder_cls": staticmethod(lambda: extended("builder")),
    }
    globals()[name] = type(theirs.__name__, (theirs,), members)
    return globals()[name]


def compile_apart(plugin: Plugin, layer_name: str, replaced: str) -> None:
    """Notes that ours took this layer whole, so that its graph differs from the one that `replaced` compiles to.

    vLLM caches compiled graphs by the values of its variables, and trusts that cache.
    """
    before = envs.environment_variables.get(plugin.engine.switch, lambda: __version__)()
    key = sha256(f"{before} {layer_name} {replaced}".encode()).hexdigest()
    envs.environment_variables[plugin.engine.switch] = lambda: key
