"""Ctrl-C saves as SIGTERM does; and a run that does not listen for SIGTERM says that it ended so."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def announce_sigterm(announce: Callable[[], None]) -> Iterator[None]:
    """Call `announce`, and end the process. A thread does it, since the main one may be waiting in a collective."""
    reader, writer, process = *os.pipe(), os.getpid()
    os.set_blocking(writer, False)

    def watch() -> None:
        while numbers := os.read(reader, 64):
            if signal.SIGTERM in numbers:
                try:
                    announce()
                finally:
                    os._exit(128 + signal.SIGTERM)

    def leave_it_to_the_thread(*_: object) -> None:
        if os.getpid() == process:
            watcher.join()
        os._exit(128 + signal.SIGTERM)

    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))  # a data loader's signals are its own
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    wakeup, handler = signal.set_wakeup_fd(writer), signal.signal(signal.SIGTERM, leave_it_to_the_thread)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, handler)
        signal.set_wakeup_fd(wakeup)
        os.close(writer)


def save_on_interrupt(announce: Callable[[], None], *, saves: bool) -> None:
    """The first Ctrl-C does what SIGTERM does, once Megatron listens for that. A second one stops at once.

    Args:
        announce: Called just before the run stops without saving.
    """
    process, asked = os.getpid(), False

    def interrupt(*_: object) -> None:
        nonlocal asked
        if os.getpid() != process:  # a data loader's worker has to outlast the save
            return
        if asked or not saves or not callable(signal.getsignal(signal.SIGTERM)):
            announce()
            raise KeyboardInterrupt
        asked = True
        signal.raise_signal(signal.SIGTERM)

    signal.signal(signal.SIGINT, interrupt)
