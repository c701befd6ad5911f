"""`map_ordered`, which schedules the batches of `Model.predict_batches`."""

import itertools
import signal
import threading

import pytest

from bcsdk.system.parallel import map_ordered


def test_slow_item_blocks_no_other_worker_and_read_ahead_is_bounded():
    item_5_started = threading.Event()
    read_items = []

    def process_item(item):
        if item == 5:
            item_5_started.set()
        return item if item != 1 or item_5_started.wait(60) else None

    results = map_ordered(process_item, (read_items.append(n) or n for n in itertools.count()), 2)
    assert list(itertools.islice(results, 2)) == [0, 1]
    assert len(read_items) <= 9
    assert list(itertools.islice(results, 50)) == list(range(2, 52))


def test_signal_delivered_to_worker_interrupts_main_thread():
    released = threading.Event()
    wait_outcomes = []

    def process_item(item):
        if item == 1:
            released.wait(0.3)  # by then, the main thread is most likely waiting
            signal.pthread_kill(threading.get_ident(), signal.SIGUSR1)
        if item:
            wait_outcomes.append(released.wait(20))

    def handle_signal(*_):
        released.set()
        raise InterruptedError

    previous_handler = signal.signal(signal.SIGUSR1, handle_signal)
    try:
        with pytest.raises(InterruptedError):
            list(map_ordered(process_item, range(3), 2))
    finally:
        signal.signal(signal.SIGUSR1, previous_handler)
    assert wait_outcomes and all(wait_outcomes)
