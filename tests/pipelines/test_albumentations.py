"""albumentations keeps its own generators, so the draws need only have the same distribution."""

import albumentations as A
import numpy as np
import pytest
from albumentations.pytorch import ToTensorV2
from PIL import Image
from support import LOADERS, filled, seeded_epochs
from torch.utils.data import Dataset

from worker_cache import CachedDataset


class Marked(Dataset):
    """The mask and the box both show where the image is white."""

    def __init__(self, *steps):
        boxes = A.BboxParams("pascal_voc", label_fields=["labels"])
        self.aug = A.Compose([A.Resize(32, 32, interpolation=0), *steps], bbox_params=boxes)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        mask = np.zeros((16, 16), np.uint8)
        mask[2:6, index : index + 3] = 255
        result = self.aug(image=np.dstack([mask] * 3), mask=mask, bboxes=[[index, 2, index + 3, 6]], labels=["cat"])
        return result["image"], result["mask"], result["bboxes"], result["labels"]


def test_images_masks_and_boxes_move_together_at_the_right_rate():
    dataset = filled(Marked(A.HorizontalFlip(p=0.25), A.OneOf([A.VerticalFlip(), A.Transpose()])))
    assert "cached: Resize; live: HorizontalFlip, OneOf" in repr(dataset)
    untouched = 0
    for _ in range(600):
        pixels, mask, boxes, labels = dataset[1]
        rows, columns = np.nonzero(mask)
        assert np.array_equal(pixels[..., 0], mask) and labels == ["cat"]
        assert boxes[0] == pytest.approx([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], abs=1e-3)
        untouched += boxes[0] == pytest.approx([2, 4, 8, 12], abs=1e-3)
    # Six standard deviations, because the generators are not seeded.
    assert untouched / 600 == pytest.approx(0.75 * 0.5, abs=0.12) and dataset.stats().misses == 0


@pytest.mark.parametrize("loader", LOADERS)
def test_workers_draw_afresh_in_each_epoch(loader):
    dataset = CachedDataset(Marked(A.RandomCrop(28, 28), A.GaussNoise(p=1), A.Normalize(), ToTensorV2()))
    epochs = seeded_epochs(dataset, loader, num_workers=1, persistent_workers=True, collate_fn=list)
    sums = [float(sample[0].sum()) for epoch in epochs for batch in epoch for sample in batch]
    assert len(set(sums)) == 16 and dataset.stats().hits == 8


def test_a_pipeline_as_the_transform_gets_the_image_and_the_mask():
    pixels = np.arange(48, dtype=np.uint8).reshape(4, 4, 3)
    dataset = CachedDataset([(Image.fromarray(pixels), pixels[..., 0], 7)], transform=A.Compose([A.VerticalFlip(p=1)]))
    flipped, mask, label = dataset[0]
    assert np.array_equal(flipped, pixels[::-1]) and np.array_equal(mask, pixels[::-1, :, 0]) and label == 7
