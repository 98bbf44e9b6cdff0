"""The digests of code and state that name a cache. Every later release must compute the same ones."""
