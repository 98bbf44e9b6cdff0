"""One suite for both stores."""

import contextlib
import os
import random
import signal
import threading
import time

import pytest
from support import Child, isolated

from worker_cache._records.disk.folder import Folder, remove
from worker_cache._records.disk.manifest import Manifest
from worker_cache._records.keys import named_key
from worker_cache._records.stores import lmdb_store


@pytest.fixture
def open_store(tmp_path, backend):
    manifest = Manifest.of("dataset", "Test", backend, None, {})
    return lambda **options: Folder.open(tmp_path / manifest.folder_name, manifest, **options)


def get(store, key):
    found = store.read([key])[0]
    return None if found is None else bytes(found)


def test_write_replace_and_remove(open_store):
    folder = open_store()
    store, name = folder.store, named_key(b"name")
    assert store.read([0, name]) == [None, None]
    for key in (0, 1_000_000, name):
        store.write(key, b"first")
        store.write(key, b"second")
        assert get(store, key) == b"second"
    store.read([0])[0][:] = b"edited"
    assert get(store, 0) == b"second"
    assert (store.dense_keys().tolist(), store.named_keys().tolist()) == ([0, 1_000_000], [name])
    store.write(0, b"")
    store.write(name, b"")
    assert (get(store, 0), store.dense_keys().tolist(), store.named_keys().tolist()) == (None, [1_000_000], [])


def test_named_keys_need_no_count_in_advance(open_store):
    folder = open_store()
    keys = [named_key(b"%d" % number) for number in range(20_000)]
    for key in keys:
        folder.store.write(key, key * 2)
    assert [bytes(found) for found in folder.store.read(keys)] == [key * 2 for key in keys]
    assert sorted(folder.store.named_keys().tolist()) == sorted(keys)


def test_growth_by_another_process_needs_no_map_size(open_store, monkeypatch):
    monkeypatch.setattr(lmdb_store, "_SMALLEST_MAP", 1 << 16)
    folder = open_store()
    child = Child(lambda: [folder.store.write(key, bytes([key]) * 300_000) for key in range(40)])
    while child.process.is_alive():
        assert get(folder.store, 39) in (None, bytes([39]) * 300_000)
    child.result()
    assert get(folder.store, 39) == bytes([39]) * 300_000


def test_a_read_only_store_beside_a_writable_one(open_store):
    writer = open_store()
    writer.store.write(0, b"zero")
    reader = open_store(read_only=True)
    for key in range(1, 4):
        writer.store.write(key, b"more")
        assert get(reader.store, key) == b"more"
    with pytest.raises(PermissionError):
        reader.store.write(9, b"no")


def test_a_removed_store_says_so(open_store):
    folder = open_store()
    folder.store.write(0, b"zero")
    isolated(remove, folder.path)
    assert not folder.store.alive() and not folder.path.exists()
    assert get(open_store().store, 0) is None


def test_random_concurrent_operations_match_a_dict(open_store):
    folder = open_store()

    def key_of(owner, number):
        return owner * 1000 + number if number % 2 else named_key(b"%d %d" % (owner, number))

    def work(owner, model):
        rng = random.Random(owner)
        for _ in range(600):
            key = key_of(owner, rng.randrange(150))
            if rng.random() < 0.5:
                model[key] = rng.randbytes(rng.choice([0, 1, 100, 5000]))
                folder.store.write(key, model[key])
            assert get(folder.store, key) == (model.get(key) or None)
            folder.store.read([key_of(rng.randrange(6), rng.randrange(150))])
        model["finished"] = owner

    def process(number):
        models = [{}, {}]
        threads = [threading.Thread(target=work, args=(2 * number + place, models[place])) for place in (0, 1)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert [model.pop("finished") for model in models] == [2 * number, 2 * number + 1]
        return {**models[0], **models[1]}

    children = [Child(process, number) for number in range(3)]
    model = {key: value for child in children for key, value in child.result().items() if value}
    assert {*folder.store.dense_keys().tolist(), *folder.store.named_keys().tolist()} == set(model)
    assert {key: get(folder.store, key) for key in model} == model
    assert get(open_store(read_only=True).store, next(iter(model)))  # a fresh look passes the structure check


@pytest.mark.parametrize("backend", ["lmdb"])
@pytest.mark.parametrize("reconnects", [False, True])
def test_a_process_that_is_stopped_at_any_moment_holds_up_no_reader(open_store, reconnects):
    folder = open_store()
    folder.store.write(0, b"value")

    def read_for_ever():
        while get(folder.store, 0):
            if reconnects:
                folder.store.before_fork()

    def read_while_it_is_stopped(pid):
        rng, values = random.Random(0), set()
        for _ in range(600 if reconnects else 3000):
            folder.store.before_fork()
            os.kill(pid, signal.SIGCONT)
            time.sleep(rng.uniform(0, 3e-4))
            os.kill(pid, signal.SIGSTOP)
            with contextlib.suppress(TimeoutError):  # a cache then reads uncached
                values.add(get(folder.store, 0))
        return values

    other = Child(read_for_ever)
    try:
        assert isolated(read_while_it_is_stopped, other.pid) == {b"value"}
    finally:
        other.kill()
