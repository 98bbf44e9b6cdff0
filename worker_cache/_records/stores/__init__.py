"""Key to bytes, behind one protocol. This layer knows files, not tensors, and leaves checksums to the one above."""
