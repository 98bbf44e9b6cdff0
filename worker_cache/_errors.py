"""The exceptions and warnings that users see, and the private ones that the layers pass up."""


class CacheError(Exception):
    """A cache or loader cannot do what was asked. The message names the cause and the cure."""


class CacheWarning(UserWarning):
    """The samples are right, but something about the cache deserves attention."""


class StaleCacheWarning(CacheWarning):
    """Code, state or source data changed, or stored data is damaged, so samples are decoded again."""


class FrozenRandomnessWarning(CacheWarning):
    """Cached code draws random numbers. So it is not cached, or a read-only cache repeats one draw in every epoch."""


class CacheFullWarning(CacheWarning):
    """There is no room for more entries. Samples that are not stored are decoded on every read."""


class LoaderError(CacheError, RuntimeError):
    """Workers cannot start or deliver. It is a RuntimeError too, as these failures are under torch's loader."""


class SharedKeyError(CacheError, ValueError):
    """`key=` gives one key to samples that differ."""


class DamageError(CacheError):
    """Stored bytes are not what was written."""


class UncacheableError(CacheError):
    """A sample cannot be stored exactly."""


class UnreadableError(CacheError):
    """A record is intact, but this process lacks a class, a package or the permission to rebuild it."""


class GoesLive(Exception):
    """The dataset has turned out to be random, or to have no keys. Look at its wrapper again, and repeat the read."""


for _public in (CacheError, CacheWarning, StaleCacheWarning, FrozenRandomnessWarning, CacheFullWarning):
    _public.__module__ = "worker_cache"
