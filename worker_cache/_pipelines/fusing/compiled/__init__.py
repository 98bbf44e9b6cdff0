"""The code that Numba compiles. It works on the arrays of `tables.py`, and knows nothing of torch."""
