"""Turn a function that reports through a callback into an iterator."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from queue import SimpleQueue
from typing import TypeVar

Item = TypeVar("Item")


def streamed(work: Callable[[Callable[[Item], None]], object]) -> Iterator[Item]:
    """The work runs in a thread, which stops when the iterator is closed."""
    items: SimpleQueue[Item | None] = SimpleQueue()
    is_closed = threading.Event()

    def report(item: Item) -> None:
        if is_closed.is_set():
            raise CancelledError
        items.put(item)

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(work, report)
        future.add_done_callback(lambda _: items.put(None))
        try:
            while (item := items.get()) is not None:
                yield item
            future.result()
        finally:
            is_closed.set()
