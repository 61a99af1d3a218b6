"""Sharing devices between sampling and an update."""

import contextlib
import threading
from collections.abc import Iterator


class DeviceLock:
    """Keeps sampling and an update, run by two threads, off the same devices at the same time.

    Programs that two threads launch could reach the devices in different orders, and then wait for each other for ever.
    Sampling goes first, so that the update runs while the samples are scored.
    """

    def __init__(self, shared: bool):
        self.lock = threading.Lock() if shared else contextlib.nullcontext()
        self.shared = shared
        self.sampled = threading.Event()
        self.sampled.set()

    def reserve_for_sampling(self) -> None:
        if self.shared:
            self.sampled.clear()

    def release(self) -> None:
        self.sampled.set()

    @contextlib.contextmanager
    def sampling(self) -> Iterator[None]:
        with self.lock:
            self.release()
            yield

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        self.sampled.wait()
        with self.lock:
            yield
