"""Runs one workload: fill, check, time in interleaved rounds, then sample memory."""

from __future__ import annotations

import contextlib
import os
import random
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timezone
from pathlib import Path

from .augment import Augment
from .check import digests
from .contestants import Entry
from .contestants.base import Data
from .decoded import Decoded
from .host import ContestantError, Host, Setting
from .results import Row
from .workloads import Sample, Workload

_AUGMENTED = Setting("augmented", workers=2)
# An epoch of a few milliseconds is the noisiest kind, so a turn repeats it.
_TURN_SECONDS = 0.1
_TURN_EPOCHS = 4


def race(workload: Workload, entries: Sequence[Entry], workers: Sequence[int], rounds: int, folder: Path) -> list[Row]:
    start = time.monotonic()

    def say(step: str) -> None:
        print(f"[{workload.name} {time.monotonic() - start:4.0f} s] {step}", file=sys.stderr, flush=True)

    say("writing and decoding the source")
    data, expected = _prepare(workload, folder)
    run = datetime.now(timezone.utc).isoformat(timespec="seconds")
    with contextlib.ExitStack() as stack:
        # Entered first, so that an interrupt closes the hosts before it waits for the threads that talk to them.
        pool = stack.enter_context(ThreadPoolExecutor(os.cpu_count()))
        lanes = []
        for entry in entries:
            lanes.append(_Lane(entry, data, workers, run))
            stack.callback(lanes[-1].host.close)

        say("filling and checking")
        list(pool.map(lambda lane: lane.prepare(folder / lane.entry.name, expected), lanes))
        # Write-back of the freshly filled caches would otherwise compete with the first rounds.
        os.sync()

        for number in range(rounds):
            say(f"round {number + 1} of {rounds}")
            for lane in random.Random(number).sample(lanes, len(lanes)):
                lane.take_turn()
                # One noisy epoch can be 2x off, so the first cut needs a wider margin.
                lane.drop_outpaced(margin=2.5 if number == 0 else 1.3)

        say("sampling memory")
        for lane in lanes:
            lane.drop_outpaced(margin=1)
            # Our loader may change path once it trusts the cache, so the first epoch does not vouch for the timed ones.
            if lane.entry.role == "ours":
                lane.recheck(expected["plain"])
        for lane in lanes:
            lane.sample_memory()
    say("done")
    return [row for lane in lanes for row in lane.rows.values()]


def _prepare(workload: Workload, folder: Path) -> tuple[Data, dict[str, list[int]]]:
    """The data, and per scenario the digests of the source's samples."""
    (folder / "source").mkdir()
    source = workload.make_source(folder / "source", workload.count)
    expected: dict[str, list[int]] = {"plain": [], "augmented": []}

    def decode() -> Iterator[Sample]:
        for start in range(0, workload.count, workload.batch_size):
            samples = [source[index] for index in range(start, start + workload.batch_size)]
            expected["plain"] += digests(workload.collate(samples), workload)
            if workload.augmented:
                expected["augmented"] += digests(workload.collate(list(map(Augment(pinned=True), samples))), workload)
            yield from samples

    return Data(workload, source, Decoded.write(decode(), folder / "decoded", workload)), expected


class _Lane:
    """One contestant's process and rows. A failure ends only the settings that it touches."""

    def __init__(self, entry: Entry, data: Data, workers: Sequence[int], run: str) -> None:
        workload = data.workload
        self.entry = entry
        self.count = workload.slow_count if entry.slow else workload.count
        self.data = Data(workload, data.source, data.decoded.head(self.count))
        self.host = Host()
        settings = [Setting("plain", count) for count in (workers if entry.uses_workers else [0])]
        if workload.augmented and entry.augments:
            settings.append(_AUGMENTED)
        self.rows = {s: Row(workload.name, s.scenario, entry.name, s.workers, self.count, run) for s in settings}
        self.live = dict(self.rows)

    def prepare(self, folder: Path, expected: dict[str, list[int]]) -> None:
        folder.mkdir()
        with self._failing(*self.live):
            disk = self.host.call("fill", self.entry, self.data, folder)
        for setting, row in list(self.live.items()):
            row.disk = disk
            with self._failing(setting):
                self.host.call("check", setting, expected[setting.scenario][: self.count])

    def take_turn(self) -> None:
        for setting, row in list(self.live.items()):
            with self._failing(setting):
                turn: list[float] = []
                while sum(turn) < _TURN_SECONDS and len(turn) < _TURN_EPOCHS:
                    turn.append(self.host.call("time", setting))
                row.seconds += turn

    def drop_outpaced(self, margin: float) -> None:
        """Stop timing the worker counts that are more than `margin` times slower than this contestant's best."""
        plain = {setting: row for setting, row in self.live.items() if setting.scenario == "plain"}
        best = max((row.rate for row in plain.values()), default=0)
        for setting, row in plain.items():
            if row.rate * margin < best:
                row.outpaced = True
                del self.live[setting]
                with self._failing(setting):
                    self.host.call("drop", setting)

    def recheck(self, expected: list[int]) -> None:
        for setting in [setting for setting in self.live if setting.scenario == "plain"]:
            with self._failing(setting):
                self.host.call("recheck", setting, expected[: self.count])

    def sample_memory(self) -> None:
        for setting, row in list(self.live.items()):
            with self._failing(setting):
                row.pss = self.host.call("pss", setting)
                # Its workers must not count toward the next setting.
                self.host.call("drop", setting)

    @contextlib.contextmanager
    def _failing(self, *settings: Setting) -> Iterator[None]:
        try:
            yield
        except ContestantError as error:
            print(f"{self.entry.name} failed:\n{error}", file=sys.stderr)
            for setting in settings:
                self.live.pop(setting, None)
                self.rows[setting].failure = str(error).strip().splitlines()[-1]
