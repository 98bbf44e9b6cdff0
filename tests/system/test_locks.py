import contextlib
import random
import signal
from concurrent.futures import ThreadPoolExecutor

from support import isolated

from worker_cache._system.interrupts import Mutex
from worker_cache._system.locks import Locks


def is_free(locks):
    """As another thread and another process see it."""

    def attempt():
        with locks.holding(5, 0) as held:
            return held

    with ThreadPoolExecutor() as pool:
        for_a_thread = pool.submit(attempt).result()
    assert isolated(attempt) == for_a_thread
    return for_a_thread


def test_a_lock_excludes_threads_and_children_until_its_block_ends(tmp_path):
    locks = Locks.at(tmp_path / "lock")
    with locks.holding(5) as held:
        assert held and not is_free(locks)
    assert is_free(locks)


def test_a_lock_whose_block_was_never_left_is_not_lost(tmp_path):
    locks = Locks.at(tmp_path / "lock")
    in_a_traceback = locks.holding(5)
    with locks.holding(5, 0) as held:
        assert held
    assert in_a_traceback.held and is_free(locks)
    dropped_one_was_held = locks.holding(5).held
    assert dropped_one_was_held and is_free(locks)


def test_a_kept_lock_excludes_its_own_thread(tmp_path):
    locks = Locks.at(tmp_path / "lock")
    with locks.keeping(5) as held:
        assert held and not locks.keeping(5).held and not locks.holding(5, 0).held and not is_free(locks)


def test_a_real_signal_never_leaves_a_mutex_held():
    def count_leaks():
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        delays, leaks = random.Random(0), 0
        for _ in range(1000):
            mutex = Mutex()
            with contextlib.suppress(KeyboardInterrupt):
                take_until_interrupted(mutex, delays.uniform(2e-5, 1e-4))
            leaks += mutex._is_owned()
        return leaks

    def take_until_interrupted(mutex, delay):
        signal.setitimer(signal.ITIMER_REAL, delay)
        while True:
            with mutex:
                pass

    assert isolated(count_leaks) == 0
