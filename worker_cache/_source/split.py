"""A dataset whose pipelines are cut: the steps before each cut are decoded once, and the others run on every read."""

from __future__ import annotations

import contextvars
import functools
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import torch

from worker_cache._codec import images, pixels
from worker_cache._codec.classes import package_name
from worker_cache._compat import released
from worker_cache._reflection import objects, origins
from worker_cache._reflection.copies import shallow_copy
from worker_cache._reflection.poll import Poll
from worker_cache._source import placeholders, steps
from worker_cache._source.libraries.library import Library
from worker_cache._source.libraries.torchvision import Torchvision
from worker_cache._source.placeholders import Destination, Placeholder, Unsplittable
from worker_cache._source.plans import Plan, Repeats, put_in_repeats, unpack_plan
from worker_cache._validity.change.roles import joined

_DEEPEST, _LONGEST_LIST = 8, 32
#: Those of the decode that is running.
_calls: contextvars.ContextVar[_Calls] = contextvars.ContextVar("calls")


class Fuser(Protocol):
    """With `fuse=True`, this decides which steady steps are left live, so that they can be fused."""

    def steps_before_floats(self, steps: list[Any]) -> int:
        """How many of these steps to cache so that an image stays uint8."""

    def fuses_whole(self, pipeline: Any, image: Any) -> bool:
        """Whether compiled code can do all that the pipeline does to this image."""


class Cut:
    """Takes a pipeline's place in the copy of the dataset. It runs the cached steps, and returns a placeholder."""

    def __init__(self, place: str, pipeline: Any, library: Library, count: int) -> None:
        self.place, self.pipeline, self.count = place, pipeline, count
        self._library, self._uses_keywords = library, library.uses_keywords
        self._head, self.tail = steps.cut(pipeline, count)
        leaves = steps.flattened(pipeline)
        self.cached_steps, self.live_steps = leaves[:count], leaves[count:]
        # Of our objects, only this attribute is hashed and watched, so the live steps are no part of the identity.
        has_settings = count and library.is_pipeline(pipeline)
        self.transform = [*self.cached_steps, library.settings_of(pipeline) if has_settings else None]

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override, unused-ignore]
        """What `isinstance` asks for. The dataset must take the branch that it would take for its pipeline."""
        return Cut if _calls.get(None) is None else type(self.pipeline)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise Unsplittable(f"looks inside its pipeline (at .{name})")

    def __call__(self, *args: Any, **kwargs: Any) -> Placeholder:
        calls = _calls.get(None)
        if calls is None or (args if self._uses_keywords else kwargs or not args):
            raise Unsplittable("calls its pipeline in a way of its own")
        inputs: Any = kwargs if self._uses_keywords else args
        if placeholders.holds_a_placeholder(inputs):
            raise Unsplittable("gives the result of one pipeline to another")
        if self._head is not None:
            inputs = self._library.run_head(self._head, inputs)
        calls.made.append((self.place, inputs if self._uses_keywords else tuple(map(calls.loaded, inputs))))
        whole = inputs if self._uses_keywords or len(inputs) > 1 else inputs[0]
        return Placeholder(len(calls.made) - 1, len(whole) if type(whole) is tuple else None)

    @property
    def is_random(self) -> bool:
        return any(steps.may_draw(step) or steps.is_unknown(step) for step in self.live_steps)

    def comparable(self, inputs: Any) -> Any:
        return self._library.comparable(self.tail, inputs)

    def finish(self, inputs: Any) -> Any:
        if self.tail is not None:
            return self._library.run_tail(self.tail, inputs)
        return inputs if self._uses_keywords or len(inputs) > 1 else inputs[0]


class _Calls:
    """The calls to cut pipelines in one decode."""

    def __init__(self) -> None:
        #: Each one's place, and the input for its live steps.
        self.made: list[tuple[str, Any]] = []
        #: By its id, each opened image with its copy.
        self._images: dict[int, tuple[Any, Any]] = {}

    def loaded(self, value: Any) -> Any:
        """An opened image is read now, where the pipeline would read it: the dataset may catch errors, or close it."""
        if not images.is_image(value) or not hasattr(value, "fp"):
            return value
        _, copy = self._images.get(id(value), (None, None))
        if copy is None or images.image_fields(copy) != images.image_fields(value):
            copy = value.copy()
            copy.format = value.format
            self._images[id(value)] = value, copy
        return copy


class _Copier:
    """Copies whatever lies on the way from a dataset to its random pipelines. All else is shared with the original."""

    def __init__(
        self, counts: Mapping[str, int], fuser: Fuser | None, trusts_unknown_steps: bool, enters_modules: bool
    ) -> None:
        self._enters_modules = enters_modules
        self._counts, self._fuser, self._trusts_unknown_steps = counts, fuser, trusts_unknown_steps
        self.cuts: dict[str, Cut] = {}
        #: Holds for as long as copying again would give the same.
        self.poll = Poll()
        self._on_the_way: set[int] = set()

    def copy(self, value: Any, place: str = "") -> Any:
        """The value itself if there is no such pipeline in it."""
        if id(value) in self._on_the_way or len(self._on_the_way) > _DEEPEST or origins.is_handle(value):
            return value
        self._on_the_way.add(id(value))
        try:
            if place and (library := steps.library_of(value)) is not None:
                return self._cut(value, place, library)
            if type(value) in (list, tuple, dict):
                return self._container(value, place)
            if type(value) is types.FunctionType:
                return self._function(value, place)
            if type(value) is functools.partial:
                parts = (value.func, value.args, value.keywords)
                function, args, keywords = copied = self._container(parts, place)
                return value if copied is parts else functools.partial(function, *args, **keywords)
            if place and isinstance(value, torch.nn.Module) and not (self._enters_modules and _augments(value)):
                return value
            return self._instance(value, place) if _can_hold_a_pipeline(value, is_root=not place) else value
        except AttributeError:  # an object whose `__init__` has not run cannot be looked into
            return value
        finally:
            self._on_the_way.discard(id(value))

    def _cut(self, pipeline: Any, place: str, library: Library) -> Any:
        self._watch_steps(pipeline)
        library.note_in_use(pipeline, steps.parts_of(pipeline))
        leaves = steps.flattened(pipeline)
        count = steps.steady_steps(pipeline, trusts_unknown_steps=self._trusts_unknown_steps)
        if self._fuser is not None and isinstance(library, Torchvision):
            count = self._fuser.steps_before_floats(leaves[:count])
        if place not in self._counts and count == len(leaves):
            return pipeline
        # A cut never moves on, so that adding a steady step to the live ones keeps the cache.
        self.cuts[place] = Cut(place, pipeline, library, min(count, self._counts.get(place, count)))
        return self.cuts[place]

    def _watch_steps(self, pipeline: Any) -> None:
        if (library := steps.library_of_pipeline(pipeline)) is not None:
            self.poll.equal(lambda: list(map(id, library.steps_of(pipeline))))
            for step in library.steps_of(pipeline):
                self._watch_steps(step)

    def _container(self, value: Any, place: str) -> Any:
        is_concatenation = type(value) is list and value and isinstance(value[0], torch.utils.data.Dataset)
        if len(value) > _LONGEST_LIST and not is_concatenation:
            return value
        items = dict(value) if type(value) is dict else dict(enumerate(value))
        copies = {key: self.copy(item, joined(place, str(key))) for key, item in items.items()}
        if all(copies[key] is item for key, item in items.items()):
            return value
        if type(value) is not tuple:
            self.poll.items(value.values() if type(value) is dict else value)
        return copies if type(value) is dict else type(value)(copies.values())

    def _replacements(self, members: Mapping[str, Any], place: str) -> dict[str, Any]:
        copies = {name: self.copy(member, joined(place, name)) for name, member in members.items()}
        return {name: copy for name, copy in copies.items() if copy is not members[name]}

    def _instance(self, value: Any, place: str) -> Any:
        state = origins.own_dict(value)
        replacements = self._replacements(dict(state), place)
        if not replacements and place:
            return value
        self.poll.items(state.values())
        # Hugging Face's datasets keep a hash of their transform, live steps and all.
        if "_fingerprint" in state and package_name(type(value)) == "datasets":
            replacements["_fingerprint"] = ""
        return shallow_copy(value, **replacements)

    def _function(self, function: types.FunctionType, place: str) -> types.FunctionType:
        """As Hugging Face's `with_transform` takes: a function that uses a pipeline from outside itself."""
        code, namespace = function.__code__, function.__globals__
        if not origins.is_users(namespace):
            return function
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        used = [name for name in objects.globals_used(function) if name not in cells]
        members = {
            **{name: namespace[name] for name in used},
            **dict(zip(cells, origins.closure_values(function), strict=True)),
        }
        replacements = self._replacements(members, place)
        if not replacements:
            return function
        for name in used:
            self.poll.same(namespace.get, name)
        self.poll.equal(lambda: list(map(id, origins.closure_values(function))))
        closure = tuple(types.CellType(replacements[name]) if name in replacements else cells[name] for name in cells)
        own_globals = {**namespace, **{name: replacements[name] for name in used if name in replacements}}
        copy = types.FunctionType(code, own_globals, function.__name__, function.__defaults__, closure)
        copy.__kwdefaults__, copy.__qualname__ = function.__kwdefaults__, function.__qualname__
        return copy


def _can_hold_a_pipeline(value: object, *, is_root: bool) -> bool:
    cls = type(value)
    is_plain = cls.__new__ is object.__new__ and not any(vars(base).get("__slots__") for base in cls.__mro__)
    if not is_plain or not cls.__dictoffset__ or any(released.is_ours(base.__module__) for base in cls.__mro__):
        return False
    # torchvision's datasets keep their pipelines in a second object too.
    is_dataset = hasattr(cls, "__getitem__") and hasattr(cls, "__len__")
    is_helper = origins.is_users_class(cls) or cls.__name__ == "StandardTransform"
    return is_root or is_dataset or is_helper


def _augments(module: torch.nn.Module) -> bool:
    """The layers of a model are no augmentation. A module that draws and has no weights is, as one for two views."""
    return next(module.parameters(), None) is None and steps.may_draw(module)


class Stored(NamedTuple):
    """The fields of the plain tuple that is stored for a sample."""

    plan: bytes
    #: The sample, with holes.
    sample: Any
    #: For each call to a pipeline, the input for its live steps.
    inputs: tuple[Any, ...]


#: Stands for a sample that cannot be split, and has to be taken from the dataset as it is.
UNSPLIT = tuple(Stored(b"", None, ()))


def _with_calls(run: Callable[[], Any]) -> tuple[Any, list[tuple[str, Any]]]:
    calls = _Calls()
    token = _calls.set(calls)
    try:
        return run(), calls.made
    finally:
        _calls.reset(token)


def _stored(sample: Any, destinations: list[Destination], calls: list[tuple[str, Any]]) -> Any:
    repeats = Repeats(compares_contents=len(calls) > 1)
    sample, inputs = repeats.take_out((sample, tuple(each for _, each in calls)))
    plan = Plan([place for place, _ in calls], destinations, repeats.of_objects, repeats.of_contents)
    return tuple(Stored(plan.pack(), sample, inputs))


#: Runs the live steps of a cut, given the number of the call in its sample and the input.
FinishCall = Callable[[Cut, int, Any], Any]


def _as_it_is(cut: Cut, call: int, inputs: Any) -> Any:
    return cut.finish(inputs)


class Split:
    def __init__(
        self,
        dataset: Any,
        counts: Mapping[str, int] | None = None,
        fuser: Fuser | None = None,
        *,
        trusts_unknown_steps: bool = False,
    ) -> None:
        """`counts` has the number of cached steps at each place, if they are to stay as they were.

        With a `fuser`, a conversion to floats is live too, even in a pipeline that has no random step.
        """
        self.original, self.fuser, self.trusts_unknown_steps = dataset, fuser, trusts_unknown_steps
        # Modules come last, because one more cut would change the identity of a dataset that has others already.
        for enters_modules in (False, True):
            self._enters_modules = enters_modules
            copier = _Copier(counts or {}, fuser, trusts_unknown_steps, enters_modules)
            #: What is decoded and watched in the dataset's place.
            self.copy = copier.copy(dataset) if _can_hold_a_pipeline(dataset, is_root=True) else dataset
            if copier.cuts:
                break
        self.cuts, self._poll = copier.cuts, copier.poll
        self.counts = dict(counts) if counts else {place: cut.count for place, cut in self.cuts.items()}
        self._copied = dict(origins.own_dict(self.copy))

    def follow_original(self) -> None:
        """Pass on whatever has been set on the user's dataset. What decoding has set on the copy stays."""
        if self._poll.holds():
            return
        copier = _Copier(self.counts, self.fuser, self.trusts_unknown_steps, self._enters_modules)
        fresh, state = dict(origins.own_dict(copier.copy(self.original))), vars(self.copy)
        state.update({name: value for name, value in fresh.items() if self._copied.get(name, fresh) is not value})
        for name in self._copied.keys() - fresh.keys():
            state.pop(name, None)
        # A sample that is being read may still need a cut that is gone.
        self.cuts, self._copied = {**self.cuts, **copier.cuts}, fresh
        self._poll = copier.poll

    def decode(self, run: Callable[[], Any]) -> Any:
        """What to store for the sample that `run` takes from the copy. Raises Unsplittable."""
        sample, calls = _with_calls(run)
        destinations: list[Destination] = []
        return _stored(placeholders.take_out(sample, destinations), destinations, calls)

    def decode_many(self, run: Callable[[], list[Any] | None]) -> list[Any] | None:
        """The same for a batch. Each sample keeps the calls whose results are in it."""
        samples, calls = _with_calls(run)
        stored = []
        for sample in samples or ():
            destinations: list[Destination] = []
            emptied = placeholders.take_out(sample, destinations)
            own = sorted({call for _, call, _ in destinations})
            destinations = [(path, own.index(call), path_in_result) for path, call, path_in_result in destinations]
            stored.append(_stored(emptied, destinations, [calls[call] for call in own]))
        return stored or None

    def finish(self, stored: Any, finish_call: FinishCall = _as_it_is) -> Any:
        """Run the live steps, and put their results into the sample."""
        plan, sample, inputs = stored
        places, destinations, same_objects, same_contents = unpack_plan(plan)
        if same_objects:
            inputs = placeholders.with_leaves(inputs, pixels.built)
        if same_objects or same_contents:
            sample, inputs = put_in_repeats((sample, inputs), same_objects, same_contents)
        calls = enumerate(zip(places, inputs, strict=True))
        results = [finish_call(self.cuts[place], call, each) for call, (place, each) in calls]
        for path, call, path_in_result in destinations:
            sample = placeholders.put_in(sample, path, placeholders.picked(results[call], path_in_result))
        return sample

    def comparable(self, stored: Any) -> Any:
        """The same for all the ways in which one sample may have been stored."""
        plan, sample, inputs = stored
        places, destinations, same_objects, same_contents = unpack_plan(plan)
        sample, inputs = put_in_repeats((sample, inputs), same_objects, same_contents)
        calls = zip(map(self.cuts.get, places), inputs, strict=True)
        inputs = tuple(each if cut is None else cut.comparable(each) for cut, each in calls)
        return tuple(Stored(Plan(places, destinations, ()).pack(), sample, inputs))

    def distinct_cuts(self) -> list[Cut]:
        """One for each pipeline, however many places it has."""
        return list({id(cut.pipeline): cut for cut in reversed(self.cuts.values())}.values())[::-1]

    def cached_steps(self) -> str:
        """Where the cuts are. This is part of the identity even under a fingerprint."""
        kinds = (
            " ".join([cut.place.rpartition(".")[2], *map(steps.name_of, cut.cached_steps)])
            for cut in self.cuts.values()
        )
        return "; ".join(dict.fromkeys(kinds))

    def describe(self) -> str:
        def listed(some: list[Any]) -> str:
            return ", ".join(map(steps.name_of, some))

        lines = (
            f"cached: {listed(cut.cached_steps) or 'only decoding'}; live: {listed(cut.live_steps) or 'nothing'}"
            for cut in self.distinct_cuts()
        )
        return " | ".join(dict.fromkeys(lines))
