"""Lets what a program's signal handler raises get through a tuning, which survives many errors of its own."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any


class _Raised(BaseException):
    """Carries a handler's error past every `except Exception`."""


@contextmanager
def passing_signals_on() -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()  # Handlers run in no other thread.
    found = {number: signal.getsignal(number) for number in signal.valid_signals()} if is_main else {}
    handlers: dict[int, Any] = {number: handler for number, handler in found.items() if callable(handler)}

    def relay(number: int, frame: FrameType | None) -> None:
        try:
            handlers[number](number, frame)
        except Exception as error:
            raise _Raised(error) from None

    try:
        for number in handlers:
            signal.signal(number, relay)
        yield
    except _Raised as raised:
        raise raised.args[0] from None
    finally:
        for number, handler in handlers.items():
            if signal.getsignal(number) is relay:
                signal.signal(number, handler)
