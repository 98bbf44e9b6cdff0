"""SimpleITK, which TorchIO reads with. Only compressed NIfTI is cached: other formats may go on in further files."""

from __future__ import annotations

import sys
from typing import Any

from worker_cache._source.calls.encoded import Declined, Encoded
from worker_cache._source.calls.sample_read import NotKept
from worker_cache._source.readers.reader import Decoding, Library

_TYPE_OF_THE_FILE = -1


def _read_image(decoding: Decoding) -> Any:
    path, pixel_type, image_io = decoding.arguments(fileName=None, outputPixelType=_TYPE_OF_THE_FILE, imageIO="")
    if not str(path).endswith(".nii.gz"):
        raise Declined
    stored = decoding.cached(Encoded.at(path), (pixel_type, image_io), decoding.call, pack=_fields_of)
    return _image_of(**stored) if isinstance(stored, dict) else stored


def _fields_of(image: Any) -> dict[str, Any]:
    header = {key: image.GetMetaData(key) for key in image.GetMetaDataKeys()}
    is_scalar = not image.GetPixelIDTypeAsString().startswith(("vector", "complex", "label"))
    # SimpleITK reads text in any encoding, and cannot always be given it back.
    if not is_scalar or not all(map(str.isascii, header.values())):
        raise NotKept(image)
    return {
        "voxels": sys.modules["SimpleITK"].GetArrayFromImage(image),
        "origin": image.GetOrigin(),
        "spacing": image.GetSpacing(),
        "direction": image.GetDirection(),
        "header": header,
    }


def _image_of(voxels: Any, origin: Any, spacing: Any, direction: Any, header: dict[str, str]) -> Any:
    image = sys.modules["SimpleITK"].GetImageFromArray(voxels, isVector=False)
    image.SetOrigin(origin)
    image.SetSpacing(spacing)
    image.SetDirection(direction)
    for key, value in header.items():
        image.SetMetaData(key, value)
    return image


LIBRARY = Library("SimpleITK", {"ReadImage": _read_image})
