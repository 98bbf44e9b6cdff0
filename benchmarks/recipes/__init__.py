"""The standard torchvision recipes with `fuse=True`, beside FFCV, TurboLoader, tensors in RAM and no cache."""
