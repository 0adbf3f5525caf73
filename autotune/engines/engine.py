"""What the commands need to know of a serving engine. `registry.py` lists one of these for each."""

import os
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any, ClassVar

from packaging.version import Version

from autotune.device import Device
from autotune.engines.integration import Library
from autotune.engines.line_flags import arguments_after
from autotune.errors import AutotuneError, InputError, summary
from autotune.machine import installed_version, triton_series
from autotune.planning.line import Line, Reading
from autotune.planning.server import Server
from autotune.problem import Problem
from autotune.store.comparisons import Software

LAYER_SETTINGS = "AUTOTUNE_LAYER_SETTINGS"  # gives the children of a comparison those of a launch line, as JSON
SERVER_ARGUMENTS = "AUTOTUNE_SERVER_ARGUMENTS"  # gives them the words after its program, likewise


class Engine(Library):
    """These facts hold without the engine being installed."""

    switch: ClassVar[str]  # the variable that turns its plugin on
    oldest: ClassVar[str]  # the oldest version that we support
    variable: ClassVar[str]  # names the folder of tuned files for its own kernels
    variable_hides_shipped: ClassVar[bool] = False  # The engine then reads none of the files that it ships.
    log_signs: ClassVar[str]  # a pattern that tells its warning of a missing file from another engine's
    quiet: ClassVar[Mapping[str, str]] = {}  # variables that keep its log out of our output
    whole: ClassVar[str]  # the module whose `WholeEngine` runs all of it, for `bench` and `profile`
    slow_to_build: ClassVar[tuple[str, ...]] = ()  # how the names begin of back ends that take long to compile
    modules: ClassVar[Sequence[str]] = ()  # that start a server under `python -m`
    libraries: ClassVar[Sequence[str]] = ()  # the packages beside it whose kernels a comparison times

    def version(self) -> str:
        version = installed_version(self.name)
        if version is None:
            raise InputError(
                f"This needs the installed {self.title}, and there is none. Run it in {self.title}'s environment. "
                "Without an engine, --dry-run shows the plan, and `autotune model MODEL` tunes our kernels alone."
            )
        return version

    def require_supported(self) -> None:
        version = self.version()
        if Version(Version(version).base_version) < Version(self.oldest):
            raise InputError(f"{self.title} {version} is not supported. Upgrade it to {self.oldest} or later.")

    def software(self, problem: Problem) -> Software:
        libraries = {name: version for name in self.libraries if (version := installed_version(name))}
        return Software(self.name, self.version(), triton_series(), problem.kernel_version, libraries)

    def load(self, module: str, what: str, is_quiet: bool = True) -> Any:
        """Imports a module of ours that imports the engine, which takes seconds. `what` names it in an error."""
        self.require_supported()
        for name, value in self.quiet.items() if is_quiet else ():
            os.environ.setdefault(name, value)
        try:
            return import_module(module)
        except Exception as error:
            raise AutotuneError(
                f"{self.title} {self.version()}'s {what} could not be imported ({summary(error)}). Check that "
                f"{self.title} itself starts here; this version of autotune was made for {self.oldest}."
            ) from None

    def cannot_run(self, device: Device) -> str | None:
        """Says why the engine's kernels cannot be tuned or compared here. It raises if the engine is missing."""
        self.version()
        if device.is_interpreter:
            return f"{self.title}'s kernels need a GPU, and none is in use. Add --dry-run to see the plan."
        return None

    @abstractmethod
    def plugin_obstacle(self) -> str | None:
        """Says why none of our hooks may be installed in this process. This may import the engine."""

    @abstractmethod
    def serve_command(self, server: Server) -> list[str]:
        """Returns the command that starts the server, with the flags that make it ask for what was tuned."""

    def line_of(self, server: Server) -> Line:
        return server.reading.line if server.reading else Line(self.serve_command(server))

    def how_to_start(self, server: Server, environment: Mapping[str, str], flags: Sequence[str]) -> str:
        return " ".join([self.line_of(server).with_variables(environment), *flags])

    def arguments_in(self, line: Line) -> list[str] | None:
        """Returns the words after the program, or None if the line does not start this engine's server."""
        return arguments_after(line.command, self.name, self.modules)

    @abstractmethod
    def read(self, line: Line, arguments: Sequence[str]) -> Reading:
        """Returns what these words mean to the engine. The line's variables are in the environment by now."""

    @abstractmethod
    def device_slug(self, device_name: str) -> str:
        """Returns a GPU's name as the engine's file names have it."""


def as_words(flags: Mapping[str, object]) -> list[str]:
    """Returns a command line's words. A flag whose value is false is left out, and one that is True stands alone."""
    words = []
    for flag, value in flags.items():
        if value:
            words += [flag] if value is True else [flag, str(value)]
    return words
