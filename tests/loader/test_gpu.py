"""These need a GPU, and skip without one. Each runs in a new interpreter, because CUDA does not survive a fork."""

import pytest
import torch
from support import python

pytestmark = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")


def test_batches_are_pinned_on_every_route(tmp_path):
    source = """
        from support import *
        from torchvision.transforms import v2
        for transform in (None, v2.CenterCrop(128), identity):
            dataset = filled(Images(40, side=128), transform=transform, fuse=True)
            for workers in (0, 2):
                batches = list(DataLoader(dataset, 4, num_workers=workers, pin_memory=True))
                assert all(field.is_pinned() for batch in batches for field in batch)
                back = [[field.cuda(non_blocking=True).cpu() for field in batch] for batch in batches]
                print(epoch(back, 128) == list(range(40)))
    """
    assert python(tmp_path, source).stdout.split() == ["True"] * 6


def test_cuda_in_a_forked_worker_is_explained(tmp_path):
    source = """
        from support import *
        torch.ones(1).cuda()
        list(DataLoader(Made(lambda index: torch.ones(1).cuda().cpu()), num_workers=1, multiprocessing_context="fork"))
    """
    assert "CUDA was used in a forked worker" in python(tmp_path, source, check=False).stderr


def test_an_encoder_on_the_gpu_is_cached_and_found_again(tmp_path):
    source = """
        from support import *
        warnings.simplefilter("error", CacheWarning)

        class Latents:
            def __init__(self):
                torch.manual_seed(0)
                self.model = torch.nn.Sequential(torch.nn.Linear(192, 512), torch.nn.GELU(), torch.nn.Linear(512, 64))
                self.model.cuda().half().eval()
            def __len__(self):
                return 100
            @torch.no_grad()
            def __getitems__(self, indices):
                return list(self.model(torch.stack(list(map(image, indices))).flatten(1).cuda().half() / 255).cpu())
            def __getitem__(self, index):
                return self.__getitems__([index])[0]

        dataset = filled(Latents(), "cache", decode_batch=32, transform=identity)
        list(DataLoader(dataset, 10, num_workers=2, multiprocessing_context="fork"))
        print(dataset.path, dataset.stats().hits)
    """
    first, second = (python(tmp_path, source).stdout for _ in range(2))
    assert first == second and first.split()[-1] == "100"
