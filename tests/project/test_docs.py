"""The Python in the README and the docs runs, and their links lead somewhere."""

import re
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import Images, filled, python

from worker_cache import DataLoader
from worker_cache._loader import threads
from worker_cache._system import limits

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
ARCHITECTURE = ROOT / "docs/architecture.md"
#: What the snippets leave to the reader.
PRELUDE = """
import multiprocessing, warnings, torch, worker_cache
multiprocessing.set_start_method("fork")  # or else the snippets would need a guard for __main__
from pathlib import Path
warnings.simplefilter("error", worker_cache.CacheWarning)

def decode(path):
    return torch.frombuffer(bytearray(Path(path).read_bytes()), dtype=torch.uint8).view(3, 4, 4)

def augment(sample):
    return sample[0].flip(2), sample[1]

paths = [f"{number}.raw" for number in range(8)]
for number, path in enumerate(paths):
    Path(path).write_bytes(bytes([number]) * 48)

class MySlowDataset(torch.utils.data.Dataset):
    def __init__(self):
        self.paths = paths
    def __len__(self):
        return len(self.paths)
    def __getitem__(self, index):
        return decode(self.paths[index]), index

import nibabel, numpy, PIL.Image
nibabel.save(nibabel.Nifti1Image(numpy.zeros((9, 9, 9), "float32"), numpy.eye(4)), "scan.nii.gz")
Path("photos/cats").mkdir(parents=True)
photo_files = [f"photos/cats/{number}.png" for number in range(4)]
for path in photo_files:
    PIL.Image.new("RGB", (40, 30)).save(path)

mask_files = [f"{number}.png" for number in range(4)]
for path in mask_files:
    PIL.Image.new("L", (40, 30)).save(path)

import av, soundfile
sound_files, video_files = ["speech.flac"], ["film.mp4"]
soundfile.write("speech.flac", numpy.random.default_rng(0).normal(0, 0.1, 16000), 16000)
with av.open("film.mp4", "w") as film:
    track = film.add_stream("mpeg4", width=64, height=48)
    for number in range(16):
        film.mux(track.encode(av.VideoFrame.from_ndarray(numpy.full((48, 64, 3), number, "uint8"))))
    film.mux(track.encode())

texts = ["a short text", "a somewhat longer one"]
def tokenize(text):
    return list(text.encode())

class MyStream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ((decode(path), 0) for path in paths)
"""


def snippets(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", list(filter(snippets, PAGES)), ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path):
    source = "\n".join(snippets(page)).replace("/scratch/", f"{tmp_path}/")
    assert python(tmp_path, PRELUDE + source + "\nprint('finished')").stdout.endswith("finished\n")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors_of(target)), f"{path}#{anchor}"


def anchors_of(page):
    titles = re.findall(r"^#+ (.*)$", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_architecture_names_each_file_that_a_gathered_batch_visits(monkeypatch):
    # However slow the machine is, the batches are made in this thread, and never seem to come from the disk.
    monkeypatch.setattr(threads, "_QUICK_SECONDS", float("inf"))
    monkeypatch.setattr(limits.resource, "getrusage", lambda _: SimpleNamespace(ru_inblock=0))
    loader = DataLoader(filled(Images(320)), batch_size=16, num_workers=2)
    time.sleep(0.2)  # a file that has just been written to is not mapped
    list(loader)
    batches, visited = iter(loader), set()
    next(batches)
    sys.setprofile(lambda frame, *_: visited.add(Path(frame.f_code.co_filename)))
    try:
        for _ in range(8):
            next(batches)
    finally:
        sys.setprofile(None)

    package = ROOT / "worker_cache"
    ours = {str(path.relative_to(package)) for path in visited if path.is_relative_to(package)}
    walk, count = re.search(r"## One batch(.*)Those are the (\d+) files", ARCHITECTURE.read_text(), re.DOTALL).groups()
    assert set(re.findall(r"`(\S+\.py)`", walk)) == ours
    assert int(count) == len(ours)
