"""The per-sample augmentation that every contestant runs."""

from __future__ import annotations

import random
from dataclasses import dataclass

import torch

from .workloads import Sample


@dataclass
class Augment:
    """A random crop to 7/8 of the side, a random flip, and conversion to float32.

    While `pinned`, the crop and flip are fixed, so that the output can be checked against the source.
    """

    pinned: bool = False

    def __call__(self, sample: Sample) -> Sample:
        image, label = sample
        slack = image.shape[-1] // 8
        side = image.shape[-1] - slack
        if self.pinned:
            top, left, flip = 1, 2, True
        else:
            top, left, flip = random.randint(0, slack), random.randint(0, slack), random.random() < 0.5
        image = image[:, top : top + side, left : left + side]
        return (image.flip(-1) if flip else image).to(torch.float32), label
