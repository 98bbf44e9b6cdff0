"""The source of a dataset whose pipelines are cut, and the proof that cutting them changes no sample."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch.utils.data import ConcatDataset

from worker_cache._cache.cache import Cache
from worker_cache._codec.compare import difference
from worker_cache._records.disk.manifest import Manifest
from worker_cache._records.options import Options
from worker_cache._reflection import generators
from worker_cache._reflection.copies import shallow_copy
from worker_cache._reflection.draws import Draws
from worker_cache._source import steps
from worker_cache._source.placeholders import Unsplittable
from worker_cache._source.plans import unpack_plan
from worker_cache._source.split import UNSPLIT, FinishCall, Split, Stored
from worker_cache._source.whole import DatasetSource
from worker_cache._system.messages import log
from worker_cache._torch.datasets import length_of
from worker_cache._validity import fallbacks
from worker_cache._validity.change.watch import OriginalState
from worker_cache._validity.files import listening
from worker_cache._validity.files.noting import Noting

#: Each sample of the proof costs two decodes.
_SAMPLES_PROVED, _MOST_MEMBERS_PROVED = 2, 4


class Unsplit(NamedTuple):
    """What the wrapper goes back to if the proof fails. Its own draws then send it on, to run live.

    It is made at wrapping, before any step has run.
    """

    source: DatasetSource
    manifest: Manifest


class OriginalSplit(NamedTuple):
    own: OriginalState
    counts: dict[str, int]
    unsplit: tuple[OriginalState, Manifest] | None
    trusts_unknown_steps: bool


class SplitSource(DatasetSource):
    __slots__ = ("split", "unsplit")

    may_seed = False

    def __init__(
        self,
        split: Split,
        files: Callable[[Any], Any] | None,
        original: OriginalState | None,
        unsplit: Unsplit | None,
        options: Options,
    ) -> None:
        super().__init__(split.copy, files, original, options)
        self.split, self.unsplit = split, unsplit

    def decode(self, argument: Any) -> Any:
        return self.decode_observed(argument)[0]

    def decode_observed(self, argument: Any) -> tuple[Any, str | None]:
        objections: list[str | None] = []

        def run() -> Any:
            sample, objection = self.observe(functools.partial(DatasetSource.decode, self), argument)
            objections.append(objection)
            return sample

        try:
            return self.split.decode(run), objections[0]
        except Unsplittable as refusal:
            return UNSPLIT, f"{refusal} for this sample, so such samples are served but not stored."

    def is_put_off(self, sample: Any) -> bool:
        return sample is UNSPLIT

    def comparable(self, sample: Any) -> Any:
        return self.split.comparable(sample) if sample[0] else sample

    def take_back(self, argument: Any, sample: Any, draws: Draws) -> None:
        if draws.ran_alone:
            draws.undo()

    def decode_many(self, arguments: list[Any]) -> list[Any] | None:
        try:
            return self.split.decode_many(functools.partial(DatasetSource.decode_many, self, arguments))
        except Unsplittable:
            return None

    def finish(self, stored: Any, argument: Any, *how: FinishCall) -> Any:
        """Run the live steps. If they raise, a dataset that handles errors gets its chance to."""
        if not stored[0]:
            return self._untouched(argument)
        try:
            return self.split.finish(stored, *how)
        except Exception:
            if not fallbacks.is_possible(self.watch.code):
                raise
        return self._untouched(argument)

    def _untouched(self, argument: Any) -> Any:
        # A copy, so that what decoding sets on itself does not land on the user's object.
        return shallow_copy(self.split.original)[argument]

    def original_state(self) -> OriginalSplit:  # type: ignore[override]
        self.split.follow_original()
        unsplit = self.unsplit and (self.unsplit.source.original_state(), self.unsplit.manifest.without_parts())
        return OriginalSplit(super().original_state(), self.split.counts, unsplit, self.split.trusts_unknown_steps)

    def unsplit_if_disproved(self, cache: Cache) -> Unsplit | None:
        """What the wrapper has to go back to now, if anything."""
        is_split = cache.shared.facts.is_split
        if is_split:
            self.unsplit = None
        return self.unsplit if is_split is False and not cache.is_closed else None

    def prove(self, cache: Cache, arguments: Iterable[Any]) -> None:
        """Settle for the whole run whether the dataset is split. It stays open while no sample decodes or is stored."""
        shared = cache.shared
        with shared.checking(12 * cache.decoder.patience()):
            if shared.facts.is_split is not None:
                return
            attempt = functools.partial(self._try_samples, cache, list(arguments))
            # The steps are the unsplit dataset's too, which must take what they write for its own work.
            watch = (self if self.unsplit is None else self.unsplit.source).watch
            is_split, objection = None, None
            if cache.options.spot_check or not cache.contents().entries:
                is_split, objection = listening.aside(watch.decoding, attempt)[0]
            # Stored samples have passed a proof, and their source data may be absent.
            if is_split is None and cache.contents().entries:
                is_split = True
            with shared.editing() as facts:
                facts.is_split = is_split
        if objection is not None:
            log.info("%s %s, so it is not split.", self.name, objection)

    def _try_samples(self, cache: Cache, arguments: list[Any]) -> tuple[bool | None, str | None]:
        held = generators.Held()
        for cut in self.split.distinct_cuts():
            for generator in steps.generators_in(cut.pipeline):
                held.add(generator)
        uses = []
        for argument in self._samples_to_prove(arguments):
            with cache.shared.editing() as facts:
                facts.check_decodes += 2
            try:
                with generators.preserved([*held, *self.watch.generators]) as start:
                    attempt = functools.partial(self._try_sample, argument, start, list(held))
                    uses.append(self.watch.decoding(Noting(self.watch.files).during, attempt)[0])
            except Unsplittable as refusal:
                return False, str(refusal)
            except Exception:  # the read that follows raises it, if this sample was asked for
                continue
        # A random pipeline that decoding never uses is no reason for another kind of cache.
        return any(uses) if uses else None, None

    def _samples_to_prove(self, arguments: list[Any]) -> list[Any]:
        dataset = self.split.original
        if not isinstance(dataset, ConcatDataset):
            has_positions = all(type(each) is int for each in arguments)
            if not has_positions:  # such indices may not be hashable
                return list({id(each): each for each in arguments}.values())[:_SAMPLES_PROVED]
            candidates = [*arguments, *range(length_of(dataset) or 0)[:_SAMPLES_PROVED]]
            return list(dict.fromkeys(candidates))[:_SAMPLES_PROVED]
        # The first sample of each kind of member, starting with those that have a cut.
        is_cut = {place.split(".")[1] for place in self.split.cuts if place.startswith("datasets.")}
        members = enumerate(zip(dataset.datasets, [0, *dataset.cumulative_sizes], strict=False))
        firsts = {type(member): start for number, (member, start) in members if str(number) in is_cut}
        return list(firsts.values())[:_MOST_MEMBERS_PROVED] or arguments[:1]

    def _try_sample(self, argument: Any, start: generators.States, of_pipelines: list[Any]) -> bool:
        """From one state of the generators, both ways must give the same. Returns whether a cut was of use."""
        # The untouched dataset goes first, so that no placeholder gets into a memo that the two share.
        expected = self._untouched(argument)
        end = generators.States(of_pipelines)
        start.restore()
        before = generators.States(self.watch.generators)
        try:
            stored = self.split.decode(functools.partial(DatasetSource.decode, self, argument))
            drew = before.moved()
            is_used = self._gains_by_a_cut(Stored(*stored))
            sample = self.split.finish(stored)
        except Exception as error:
            raise Unsplittable(f"raises {error!r} when its pipeline is cut") from error
        if is_used and drew:
            raise Unsplittable("draws random numbers or seeds a generator outside its pipeline's random steps")
        if is_used and (field := difference(expected, sample)) is not None:
            raise Unsplittable(f"gives another result (in {field}) when its pipeline is cut")
        if is_used and end.moved():
            raise Unsplittable("sets the state of a generator between calls to its pipeline")
        return is_used

    def _gains_by_a_cut(self, stored: Stored) -> bool:
        """Steady steps are left live only to be fused. If they cannot be, it is faster to cache their result."""
        for place, inputs in zip(unpack_plan(stored.plan).places, stored.inputs, strict=True):
            cut = self.split.cuts[place]
            if self.split.fuser is None or cut.is_random:
                return True
            if len(inputs) == 1 and self.split.fuser.fuses_whole(cut.tail, inputs[0]):
                return True
        return False
