"""The code that Numba compiles. It works on the arrays of `structs.py`, and knows nothing of torch."""
