"""The errors that users see. Each message names the cause and the fix."""

import math
import re


class AutotuneError(Exception):
    """The job could not be done. Commands print the message and exit with 1."""


class InputError(AutotuneError, ValueError):
    """An argument, flag or file is wrong. Commands print the message and exit with 2."""


class UnsupportedError(InputError):
    """A model has a layer that we cannot run. `autotune model` names it and goes on with the others."""

    def __init__(self, what: str, why: str) -> None:
        super().__init__(what, why)
        self.what, self.why = what, why

    def __str__(self) -> str:
        return f"{self.what}: {self.why}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, UnsupportedError) and self.args == other.args

    def __hash__(self) -> int:
        return hash(self.args)


class MachineError(AutotuneError):
    """The machine failed, for example with a full disk. It ends a run, and is never held against a config."""

    def __str__(self) -> str:
        return (
            f"The run was stopped by a fault of this machine: {self.args[0]}. Mend that and run the same command; "
            "finished trials are kept."
        )


class MemoryTakenError(MachineError):
    """The GPU's memory ran out while other processes held some of it."""


_MACHINE_WORDS = re.compile(
    r"No space left on device|Disk quota exceeded|Too many open files|Read-only file system|Input/output error"
    r"|Cannot allocate memory|can't allocate memory|Memory allocation failure|MemoryError\b(?<!OfMemoryError)|bad_alloc"
    r"|LLVM ERROR: out of memory|IO failure on output stream"
)


def printable(text: object, most: int = 300) -> str:
    """Any value as text of bounded length that every encoder takes."""
    if isinstance(text, int) and abs(text) >= 10**30:
        return f"{'-' * (text < 0)}1e{int(math.log10(abs(text)))} or so"
    return str(text)[:most].encode(errors="backslashreplace").decode()


def summary(error: BaseException) -> str:
    """One line for an exception. Triton wraps its errors in source listings, so take the innermost cause."""
    while error.__cause__ is not None:
        error = error.__cause__
    lines = str(getattr(error, "error_message", None) or error).strip().splitlines()
    return f"{type(error).__name__}: {printable(lines[0])}" if lines else type(error).__name__


def sentence(error: BaseException) -> str:
    """The same without the exception's class or a full stop, for a message that another project wrote for people."""
    return summary(error).split(": ", 1)[-1].rstrip(".")


def machine_fault(cause: BaseException | str | None) -> MachineError | None:
    """If this exception, one behind it, or a dead process's last output is the machine's doing, an error to raise."""
    while cause is not None:
        if isinstance(cause, MachineError):
            return cause
        if isinstance(cause, MemoryError) or (isinstance(cause, OSError) and cause.errno):  # `inspect` raises others
            return MachineError(summary(cause))
        if words := _MACHINE_WORDS.search(str(cause)):  # a compiler's subprocess can only say so
            return MachineError(words[0])
        cause = None if isinstance(cause, str) else cause.__cause__
    return None
