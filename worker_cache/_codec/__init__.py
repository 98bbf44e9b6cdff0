"""A sample to a layout and a body, and back. This layer knows tensors, not files."""
