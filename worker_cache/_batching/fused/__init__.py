"""Runs the known image steps of a pipeline as compiled code. Only `compiled` imports Numba, and only on demand."""
