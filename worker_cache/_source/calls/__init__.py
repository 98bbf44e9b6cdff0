"""Caches single calls: of a cached function, and of the readers and named calls of a dataset that runs live."""
