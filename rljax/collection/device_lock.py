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
        self.unreserved = threading.Event()
        self.unreserved.set()

    def reserve_for_sampling(self) -> None:
        """Makes the next update wait until sampling has begun, or until `release`."""
        if self.shared:
            self.unreserved.clear()

    def release(self) -> None:
        """Ends a reservation, so that the update may have the devices once they are free."""
        self.unreserved.set()

    @contextlib.contextmanager
    def sampling(self) -> Iterator[None]:
        """Holds the devices for sampling."""
        with self.lock:
            self.release()
            yield

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        """Holds the devices for an update, after any sampling that they were reserved for."""
        self.unreserved.wait()
        with self.lock:
            yield
