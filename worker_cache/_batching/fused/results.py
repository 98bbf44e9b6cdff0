"""What the kernels have written, as the real steps would have returned it."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from worker_cache._batching.fused.engine.structs import Table


class Results(NamedTuple):
    #: The samples come first, and then the channels.
    values: Table
    dtype: torch.dtype
    #: That of a tensor, or None for PIL images.
    cls: Any

    def stacked(self) -> torch.Tensor:
        return self._tensor(self.values)

    def one_by_one(self) -> list[Any]:
        """Each has a storage of its own, so that saving or sending it does not take the others along."""
        if self.cls is None:
            return list(map(_pillow_image, self.values))
        images = list(map(self._tensor, self.values))
        return images if self.cls is torch.Tensor else [image.as_subclass(self.cls) for image in images]

    def _tensor(self, values: Table) -> torch.Tensor:
        tensor = torch.from_numpy(values)
        # Even a conversion that does nothing would hand the GIL to another thread.
        return tensor if tensor.dtype == self.dtype else tensor.to(self.dtype)


def _pillow_image(planes: Table) -> Any:
    from PIL import Image

    # Pillow reads channels that take turns by the row, which is far quicker to arrange than by the pixel.
    channels, height, width = planes.shape
    mode, order = ("RGB", "RGB;L") if channels == 3 else ("L", "L")
    return Image.frombytes(mode, (width, height), planes.transpose(1, 0, 2).tobytes(), "raw", order)
