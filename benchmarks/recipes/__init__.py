"""The standard torchvision recipes with `fuse=True`, beside FFCV, tensors in RAM and no cache."""
