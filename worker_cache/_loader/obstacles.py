"""What keeps a loader from reading whole batches from the cache, in words for its user."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset, default_collate

from worker_cache._batching.caches import Caches
from worker_cache._batching.fused.fusion import Fusion
from worker_cache._batching.maker import Made, UsersWork
from worker_cache._batching.view import CacheView, have_same_steps
from worker_cache._source.steps import name_of

_ON_BATCHES = "Apply it to whole batches in the training loop, or on the GPU."
_ONE_SHAPE = "Only samples of one shape can be read a batch at a time. For others, more workers are all that helps."
_FUSE = 'Pass fuse=True to CachedDataset. It needs pip install "worker-cache[fuse]".'


class Obstacle(NamedTuple):
    reason: str
    cure: str
    #: A better one, which would fail unless the samples can be stacked as they are.
    cure_if_alike: str = ""


LIVE = Obstacle("the dataset runs live", "")
OLD_COPY = Obstacle(
    "the persistent workers keep the dataset and its steps as they were before a change",
    "Make a new loader after each change, or leave out persistent_workers.",
)
#: Its cure depends on why.
MISSES = Obstacle("not every sample is in the cache, or the cache is not in use", "")
_SINGLE_SAMPLES = Obstacle(
    "the stored samples differ in shape, or have a field or an image that must be read sample by sample",
    "Store fields of one shape, as tensors, arrays, numbers or strings. For fuse=True, store RGB or grey uint8 images.",
)


def of_batch(made: Made | None) -> Obstacle:
    """For a batch that needed the user's code. With None, the threads could not read the cache."""
    if made is None or made.users_work is UsersWork.DECODING:
        return MISSES
    if made.left_out:
        cure = "Move the step before the conversion to floats, or change its option."
        return Obstacle(f"the pipeline runs {made.left_out}, which cannot be fused", cure)
    return _SINGLE_SAMPLES


def obstacle_of(loader: DataLoader[Any], caches: Caches | None) -> Obstacle | None:
    """None if only what the cache holds can stand in the way."""
    if isinstance(loader.dataset, IterableDataset):
        return Obstacle("the dataset is a stream", "Use a map-style CachedDataset, if the samples can be indexed.")
    if caches is None:
        reason = f"the dataset is a {type(loader.dataset).__name__}, and not a CachedDataset or made only of them"
        return Obstacle(reason, "Wrap it in CachedDataset, as the outermost wrapper.")
    if any(view.live for view in caches.views):
        return LIVE
    if loader.batch_sampler is None:
        return Obstacle(
            "batch_size is None", _ONE_SHAPE, "If its samples are not batches already, give it a batch_size."
        )
    for view in caches.views:
        if view.is_overridden:
            return Obstacle("a subclass of CachedDataset has its own __getitem__", f"Move its work out. {_ON_BATCHES}")
        if not view.may_skip_user_code:
            return _steps_in_the_way(view)
    if not have_same_steps(caches.views):
        return Obstacle("the members of the ConcatDataset have different steps", "Give them all the same steps.")
    if loader.collate_fn != default_collate:
        function = getattr(loader.collate_fn, "__wrapped__", loader.collate_fn)
        reason = f"collate_fn={getattr(function, '__name__', name_of(function))} takes single samples"
        return Obstacle(reason, _ONE_SHAPE, "Leave out collate_fn, and do its work on the batch in the training loop.")
    return None


def _steps_in_the_way(view: CacheView) -> Obstacle:
    fusion = Fusion(view.split, view.transform)
    recipes = [recipe for recipe in fusion.recipes() if recipe.steps]
    where = "transform=" if view.split is None else "the dataset's pipeline"
    if not view.cache.options.fuse and fusion.may_gain:
        names = ", ".join(name_of(step) for recipe in recipes for step in recipe.steps)
        cure = "Fill a cache with fuse=True, and read that." if view.cache.options.read_only else _FUSE
        return Obstacle(f"{where} runs on each sample ({names}), and fuse=False", cure)
    unknown = [name for recipe in recipes for name in recipe.unknown_steps()]
    if not unknown:
        return Obstacle("there is a transform= after the dataset's own pipeline", "Make one pipeline of the two.")
    return Obstacle(f"{where} runs {', '.join(unknown)} on each sample, which cannot be fused", _ON_BATCHES)
