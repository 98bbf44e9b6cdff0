"""Another process, with other ids, hashes and generators, finds each library's cache."""

import json

import pytest
from support import python

SCRIPT = """
    import json, sys
    import albumentations as A, datasets, monai, numpy as np, timm.data
    from monai import transforms as M
    from torchvision.datasets import ImageFolder
    from torchvision.transforms import v2
    from worker_cache import CachedDataset

    class Arrays:
        def __init__(self, *steps):
            boxes = A.BboxParams("pascal_voc", label_fields=["labels"])
            self.transform = A.Compose([A.Resize(8, 8), *steps, A.Normalize()], bbox_params=boxes)
        def __len__(self):
            return 12
        def __getitem__(self, index):
            pixels = np.full((9, 9, 3), index, np.uint8)
            return self.transform(image=pixels, bboxes=[[1, 1, 5, 5]], labels=[0])["image"]

    def scans(*steps):
        rows = [{"image": path} for path, _ in ImageFolder(root).samples]
        loading = [M.LoadImaged("image", ensure_channel_first=True), M.Resized("image", (8, 8))]
        return monai.data.Dataset(rows, M.Compose([*loading, *steps]))

    def prepare(rows):
        return {"pixels": [crop(picture) for picture in rows["image"]]}

    root = sys.argv[1]
    crop = v2.Compose([v2.Resize(9), v2.RandomCrop(8)])
    table = datasets.Dataset.from_dict({"image": [path for path, _ in ImageFolder(root).samples]})
    kinds = {
        "torchvision": ImageFolder(root, crop),
        "timm": timm.data.ImageDataset(root, transform=timm.data.create_transform(8, is_training=True)),
        "albumentations": Arrays(A.HorizontalFlip()),
        "steady albumentations": Arrays(),
        "monai": scans(M.RandFlipd("image")),
        "steady monai": scans(),
        "hugging face": table.cast_column("image", datasets.Image()).with_transform(prepare),
    }
    hits = {}
    for name, plain in kinds.items():
        dataset = CachedDataset(plain, f"caches/{name}")
        list(dataset[:])
        hits[name] = dataset.stats().hits
    print(json.dumps(hits))
"""


@pytest.mark.soak  # the test of release 0.2.0 opens such caches from a second process too
def test_a_second_run_has_only_hits(photos, tmp_path):
    first, second = (json.loads(python(tmp_path, SCRIPT, photos, PYTHONHASHSEED=seed).stdout) for seed in "12")
    assert first == dict.fromkeys(first, 0) and second == dict.fromkeys(first, 12)
