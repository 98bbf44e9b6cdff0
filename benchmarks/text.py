"""Texts that BERT's tokenizer encodes in `__getitem__`: warm epochs against no cache, with 2 workers."""

from __future__ import annotations

import functools
import textwrap
from pydoc_data.topics import topics

import torch
from tokenizers import Padding, Tokenizer, Truncation
from torch.nn.utils.rnn import pad_sequence

from benchmarks.timing import consume, race, report
from worker_cache import CachedDataset, DataLoader

LENGTH, CHARACTERS, TOKENS = 16_384, 1000, 256

Sample = tuple[torch.Tensor, int]


class Texts(torch.utils.data.Dataset[Sample]):
    """Passages of the help texts that come with Python."""

    def __init__(self, *, pads: bool) -> None:
        self.texts = textwrap.wrap(" ".join(" ".join(topics.values()).split()), CHARACTERS)
        self.tokenizer = Tokenizer.from_pretrained("google-bert/bert-base-uncased").compile()
        self.padding = Padding(length=TOKENS) if pads else None
        self.truncation = Truncation(TOKENS)

    def __len__(self) -> int:
        return LENGTH

    def __getitem__(self, index: int) -> Sample:
        text = self.texts[index % len(self.texts)]
        encoding = self.tokenizer.encode(text, padding=self.padding, truncation=self.truncation)
        return torch.tensor(encoding.ids), index


def pad(samples: list[Sample]) -> tuple[torch.Tensor, torch.Tensor]:
    tokens, labels = zip(*samples, strict=True)
    return pad_sequence(list(tokens), batch_first=True), torch.tensor(labels)


def main() -> None:
    for title, collate_fn in (("padded by the tokenizer", None), ("padded in a collate_fn", pad)):
        plain = Texts(pads=collate_fn is None)
        cached = CachedDataset(plain)
        cached.warm(progress=False)
        if not all(torch.equal(plain[index][0], cached[index][0]) for index in range(len(plain.texts))):
            raise SystemExit("the datasets gave different samples")
        options = {"shuffle": True, "num_workers": 2, "persistent_workers": True, "collate_fn": collate_fn}
        loaders = {"no cache": DataLoader(plain, 64, **options), "warm": DataLoader(cached, 64, **options)}
        report(title, race({label: functools.partial(consume, each) for label, each in loaders.items()}, 5), LENGTH)


if __name__ == "__main__":
    main()
