"""The guard that keeps Ctrl-C out of work which must not be left half done."""

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def defer_ctrl_c() -> Iterator[None]:
    """Runs the handler of a Ctrl-C only when the block has ended."""
    handler = signal.getsignal(signal.SIGINT)
    # Only a handler in Python can raise, and only in the main thread.
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    arrived: list[int] = []
    signal.signal(signal.SIGINT, lambda number, _: arrived.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if arrived:
            handler(signal.SIGINT, None)
