"""Get or decode: fetching records, filling the cache, and the checks that decide whether it may be used."""
