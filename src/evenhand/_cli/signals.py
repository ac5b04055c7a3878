"""Handling SIGINT (Ctrl-C) and the termination signals."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Windows has no SIGHUP.
TERMINATION_SIGNALS = [member for member in signal.Signals if member.name in ("SIGTERM", "SIGHUP")]


@contextmanager
def handle_signals(handler: Callable[[int], object], *numbers: signal.Signals) -> Iterator[None]:
    """Send the signals `numbers` to `handler` within the block. Outside the main thread this does nothing."""
    handled = numbers if threading.current_thread() is threading.main_thread() else ()
    # An ignored signal, as under nohup, stays ignored.
    handled = tuple(signal_number for signal_number in handled if signal.getsignal(signal_number) != signal.SIG_IGN)
    previous_handlers = {
        signal_number: signal.signal(signal_number, lambda received, _: handler(received)) for signal_number in handled
    }
    try:
        yield
    finally:
        for signal_number, previous in previous_handlers.items():
            signal.signal(signal_number, previous)


@contextmanager
def defer_signals() -> Iterator[None]:
    """Defer SIGINT, SIGTERM and SIGHUP until the end of the block."""
    received: list[int] = []
    with handle_signals(received.append, signal.SIGINT, *TERMINATION_SIGNALS):
        # Child processes inherit the mask, so Ctrl-C reaches only this process, which then stops them.
        set_mask = getattr(signal, "pthread_sigmask", lambda *_: None)
        set_mask(getattr(signal, "SIG_BLOCK", 0), {signal.SIGINT})
        try:
            yield
        finally:
            set_mask(getattr(signal, "SIG_UNBLOCK", 0), {signal.SIGINT})
    if received:
        signal.raise_signal(received[0])
