"""The errors that users see. Each message names the cause and the fix."""


class AutotuneError(Exception):
    """The job could not be done. Commands print the message and exit with 1."""


class InputError(AutotuneError, ValueError):
    """An argument, flag or file is wrong. Commands print the message and exit with 2."""


def summary(error: BaseException) -> str:
    """One line for an exception. Triton wraps its errors in source listings, so take the innermost cause."""
    while error.__cause__ is not None:
        error = error.__cause__
    lines = str(getattr(error, "error_message", None) or error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__
