"""Describes what a version offers to programs. At a release, store it: python tests/released/interface.py > FILE."""

import inspect
import json
from dataclasses import fields, is_dataclass
from importlib import import_module

import typer

import autotune
from autotune.cli import app

MODULES = ("autotune.analysis.plots", "autotune.analysis.tables")  # the only module paths that the docs name


def parameters(function):
    """Each as its name, its kind, and the text of its default if it has one."""
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default).split(" at 0x")[0]]
        for each in inspect.signature(function).parameters.values()
    ]


def members(kind):
    """A method's parameters, and None for any other attribute. What Python's own classes bring is left out."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("autotune")]
    names = {name for base in ours for name in vars(base)} | {
        each.name for each in (is_dataclass(kind) and fields(kind)) or ()
    }
    return {
        name: parameters(member)
        if callable(member := getattr(kind, name, None)) and inspect.isroutine(member)
        else None
        for name in sorted(names)
        if not name.startswith("_")
    }


def describe(value):
    if not inspect.isclass(value):
        return {"parameters": parameters(value)}
    return {"parameters": parameters(value) if is_dataclass(value) else [], "members": members(value)}


def flags(command):
    """Each spelling, and whether it takes a value."""
    return {
        spelling if each.param_type_name == "option" else f"argument {at}": not getattr(each, "is_flag", False)
        for at, each in enumerate(sorted(command.params, key=lambda each: each.param_type_name))
        for spelling in each.opts
    }


def interface():
    names = {name: describe(getattr(autotune, name)) for name in autotune.__all__}
    for module in map(import_module, MODULES):
        for name, value in vars(module).items():
            if inspect.isfunction(value) and value.__module__ == module.__name__ and not name.startswith("_"):
                names[f"{module.__name__}.{name}"] = describe(value)
    commands = typer.main.get_command(app).commands
    return {"names": names, "commands": {name: flags(command) for name, command in commands.items()}}


if __name__ == "__main__":
    parts = (
        f"{json.dumps(part)}: {{\n" + ",\n".join(f" {json.dumps(k)}: {json.dumps(v)}" for k, v in found.items()) + "\n}"
        for part, found in interface().items()
    )
    print("{" + ",\n".join(parts) + "}")
