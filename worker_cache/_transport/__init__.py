"""Batches on their way from a worker to the trainer, and the descriptors that they cost."""
