"""The compiled code that all steps share. It works on the records of `structs.py`, and knows nothing of torch."""
