"""Holds Ctrl-C and SIGTERM back while we do something that must not be left half done."""

import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def deferred(numbers: Iterable[int] = STOP_SIGNALS) -> Iterator[None]:
    """A signal that arrives in the block goes to its own handler, once, when the block ends."""
    arrived: set[int] = set()

    def deliver(number: int) -> None:
        if number in arrived:
            signal.raise_signal(number)

    # Python runs handlers only on the main thread, so no other thread is ever interrupted.
    is_main = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.getsignal(number) for number in numbers if is_main}
    with ExitStack() as deliveries, ExitStack() as restore:
        for number, handler in handlers.items():
            if handler not in (None, signal.SIG_IGN):
                deliveries.callback(deliver, number)
                restore.callback(signal.signal, number, handler)
                signal.signal(number, lambda number, _: arrived.add(number))
        yield
