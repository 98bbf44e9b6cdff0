"""worker_cache against other dataset caches. Run `python -m benchmarks.peers --help`."""
