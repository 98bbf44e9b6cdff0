"""Compiling the kernels, and keeping them inside their memory."""

import json
import shutil

from support import ROOT, python

WRAP = """
    import json, sys, torch
    from torchvision.transforms import v2
    from worker_cache import CachedDataset
    from worker_cache._batching.fused.engine import kernels

    compiler, loaded = kernels.compiler(), {}
    real = compiler.compiled

    def compiled(function, parameters):
        kernel = real(function, parameters)
        loaded[function.__module__.rpartition(".")[2]] = bool(kernel.cache_hits)
        return kernel

    compiler.compiled = compiled
    steps = v2.Compose([getattr(v2, name)() for name in sys.argv[1:]])
    dataset = CachedDataset([torch.ones(3, 4, 4, dtype=torch.uint8)], transform=steps, fuse=True)
    at_wrapping = dict(loaded)
    assert dataset[0].shape == (3, 4, 4) and loaded == at_wrapping
    print(json.dumps(loaded))
"""
SHARED = ["batches", "flushing", "locating", "writing"]


def test_a_recipe_compiles_its_own_steps_once_and_says_so(tmp_path):
    package = shutil.copytree(ROOT / "worker_cache", tmp_path / "site" / "worker_cache")
    environment = {"PYTHONPATH": str(package.parent), "NUMBA_CACHE_DIR": str(tmp_path / "numba")}

    def wrap(*steps):
        done = python(tmp_path, WRAP, *steps, **environment)
        were_cached = json.loads(done.stdout)
        compiled = sorted(name for name, was_cached in were_cached.items() if not was_cached)
        assert done.stderr.count("compiling the fused steps") == bool(compiled)
        return compiled

    assert wrap("RandomHorizontalFlip") == sorted([*SHARED, "flip"])
    assert wrap("RandomVerticalFlip") == []
    assert wrap("RandomVerticalFlip", "RandomEqualize") == ["amounts", "equalize", "random_apply"]
    for pattern, size in (("equalize.*.nbi", 0), ("amounts.*.nbc", 100), ("random_apply.*.nbi", 30)):
        (path,) = tmp_path.glob(f"numba/*/{pattern}")
        path.write_bytes(path.read_bytes()[:size])
    assert wrap("RandomVerticalFlip", "RandomEqualize") == ["amounts", "equalize", "random_apply"]
    assert wrap("RandomVerticalFlip", "RandomEqualize") == []
    # As after an upgrade, the records that all kernels share are no longer those that they were compiled with.
    with open(package / "_batching/fused/engine/structs.py", "a") as file:
        file.write("# An edit.\n")
    assert wrap("RandomHorizontalFlip") == sorted([*SHARED, "flip"])


def test_no_kernel_reads_or_writes_outside_an_image_whatever_its_sizes_say(tmp_path):
    """The image and the result each touch a page that cannot be used, so that a stray access would kill the process.

    The C library checks the ends of the kernels' own memory as they free it.
    """
    source = """
        import ctypes, mmap, random
        import numpy as np
        from fusing import segment_of
        from timm.data import auto_augment as timms
        from torchvision.transforms import InterpolationMode as Mode, v2
        from worker_cache._batching.fused.engine import structs
        from worker_cache._batching.fused.programs import Batch
        from worker_cache._codec import pixels

        def guarded(size):
            memory = np.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), np.uint8)
            for guard in (0, size + mmap.PAGESIZE):
                assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + guard), mmap.PAGESIZE, 0) == 0
            return memory[mmap.PAGESIZE : -mmap.PAGESIZE]

        random.seed(0)
        pick, source, result = random.choice, guarded(1 << 16), guarded(1 << 20)
        source[:] = np.random.default_rng(0).integers(0, 256, len(source))
        size = lambda: (pick([1, 2, 5, 12, 33, 50]), pick([1, 2, 5, 12, 33, 50]))
        filter = lambda: pick([Mode.NEAREST, Mode.BILINEAR, Mode.BICUBIC])
        mode = lambda: pick(["constant", "edge", "reflect", "symmetric"])
        timms_op = lambda: timms.AugmentOp(pick(list(timms.NAME_TO_OP)), 1.0, pick([3, 10]))
        steps = [
            lambda: v2.RandomResizedCrop(size(), interpolation=filter()),
            lambda: v2.Resize(size(), filter()),
            lambda: v2.RandomCrop(size(), pick([None, 3, 40]), True, pick([0, 7])),
            lambda: v2.CenterCrop(size()),
            lambda: v2.Pad(pick([1, [0, 5], [9, 0, 2, 1]]), padding_mode=mode()),
            lambda: v2.RandomHorizontalFlip(),
            lambda: v2.RandomVerticalFlip(),
            lambda: v2.RandomAffine(180, (1, 1), (0.001, 9), 89, filter()),
            lambda: v2.TrivialAugmentWide(interpolation=filter()),
            lambda: v2.ColorJitter(1e6, 1, 1, 0.5),
            lambda: v2.GaussianBlur(pick([1, 3, 23]), (0.1, 9)),
            lambda: v2.RandomErasing(1),
            lambda: v2.Grayscale(3),
            timms_op,
            lambda: timms.AugMixAugment([timms_op()]),
        ]
        endings = [[], [v2.PILToTensor()], [v2.ToTensor()], [v2.ToTensor(), v2.RandomErasing(1, value="random")]]
        done = damaged = 0
        for _ in range(1500):
            pipeline = v2.Compose([pick(steps)() for _ in range(pick([1, 2, 4]))] + pick(endings))
            channels = 3 if "AugmentOp" in repr(pipeline) or "AugMix" in repr(pipeline) else pick([1, 3])
            program = segment_of(pipeline, pixels.Form(pixels.PIL, channels)).program
            for seed in range(20):
                (height, width), is_at_the_end = size(), seed % 2
                length = height * width * channels
                address = source.ctypes.data + (len(source) - length) * is_at_the_end
                image = np.array([(address, length, height, width, channels, pick([0, 1]), 0, 0, 0)], structs.IMAGE)
                if seed == 0:
                    image[pick(["height", "width"])] = pick([-1, 0, 51, 1 << 32, (1 << 63) - 1, -(1 << 63)])
                drawn = program.draw(image, [Batch(1, random.getrandbits(64))])
                damaged += seed == 0 and drawn is None
                allocate = (lambda size: result[-size:]) if is_at_the_end else (lambda size: result[:size])
                done += drawn is not None and program.render(drawn, allocate) is not None
        print(damaged, done)
    """
    checks = {"LD_PRELOAD": "libc_malloc_debug.so.0", "MALLOC_CHECK_": "3"}
    damaged, done = map(int, python(tmp_path, source, **checks).stdout.split())
    assert damaged == 1500 and done > 20_000
