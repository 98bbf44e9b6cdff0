"""The loader and what feeds it."""
