"""What our own code stands for inside a user's identity.

A dataset may hold our objects and call our functions. Release 0.1.0 described those by their modules and by the names
in their code. Those descriptions are fixed here, so that we can move and rewrite our code without orphaning caches.
Never edit them.
"""

from __future__ import annotations

from typing import Any

_MODULES = {
    "ArenaCollate": "_transport.collate",
    "Cache": "_cache.cache",
    "CacheStats": "_cache.stats",
    "CachedDataset": "_datasets.map_style",
    "CachedFunction": "_datasets.function",
    "CachedIterableDataset": "_datasets.iterable",
    "DataLoader": "_loader.data_loader",
    "DatasetSource": "_datasets.indexing",
    "Estimate": "_cache.stats",
    "FdBudget": "_loader.fd_budget",
    "NodeLocalSampler": "_loader.sampler",
    "Options": "_cache.options",
    "Prefetcher": "_loader.prefetch",
    "Wrapper": "_datasets.wrapper",
    "_StreamSource": "_datasets.iterable",
    "cached": "_datasets.function",
    "fd_budget": "_loader.fd_budget",
    "prefetch": "_loader.prefetch",
}

#: The attribute names that reading through one of our objects mentioned. A user's counter that happened to have one
#: of these names counted as state.
_NAMES = {
    "CachedFunction": """_bytes _cache _files _function _is_method _key _name _opened _options _root _run _signature
        _source_for _sources _state_of apply_defaults argument_bytes arguments backend bind changes contents dumps
        encode establish finalize fingerprint function get is_unused ismethod items join key mutex named_key of
        parameters pop read sort_keys startswith state suppress watch""",
    "CachedDataset": """_cache _inner _keyed _read _require_same_parent _sharing _source _subsets dataset endswith keyed
        length manifest read site startswith through transform unwrap_subsets""",
    "CachedIterableDataset": """Pass _cache _passes _rank _shard _sharing _shuffle _source dataset default_rng endswith
        id initial_seed num_workers number order random rank_and_world replays run samples seed site startswith
        transform warn""",
    "Prefetcher": "_ _iterable _reader _settle _size even_if_wanted finish items starting startswith",
    "NodeLocalSampler": """SeedSequence _first _local_rank _local_size _order _share cpu device generate_state numpy
        random resize""",
}


def is_ours(module: object) -> bool:
    """Whether a module name is this package or lies inside it."""
    return str(module).partition(".")[0] == "worker_cache"


def module_of(code: type | object) -> str:
    """The module that a class or function counts as defined in. For whatever is new to us, that is the package."""
    module = code.__module__
    if not is_ours(module):
        return module
    outermost = str(getattr(code, "__qualname__", "")).partition(".")[0]
    return f"worker_cache.{_MODULES[outermost]}" if outermost in _MODULES else "worker_cache"


def names_in(cls: type) -> list[str]:
    """The names that one of our classes counts as mentioning."""
    return _NAMES.get(cls.__qualname__, "").split()


def without_our_layer(function: Any) -> Any:
    """A dataset's method counts the same whether it was taken from the dataset or from its wrapper."""
    return (
        function.__wrapped__
        if is_ours(type(function).__module__) and type(function).__name__ == "Forwarded"
        else function
    )
