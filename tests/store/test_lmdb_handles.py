"""py-lmdb allows a process one handle on a folder."""

import threading

import lmdb

from worker_cache._records.stores.lmdb_store import LmdbStore
from worker_cache._system.locks import Locks


def test_a_store_waits_for_a_handle_that_another_thread_is_closing(tmp_path):
    first = LmdbStore(tmp_path, Locks.at(tmp_path / "lock"))
    first.write(0, b"record")
    first.close()
    second = LmdbStore(tmp_path, Locks.at(tmp_path / "lock"))
    closing = threading.Timer(0.05, lmdb.open(str(tmp_path), readonly=True).close)
    closing.start()
    try:
        assert list(map(bytes, second.read([0]))) == [b"record"]
    finally:
        closing.join()
