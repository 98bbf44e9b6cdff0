"""PIL images as plain data. Pillow is imported only once a sample holds an image."""

from __future__ import annotations

import numbers
import sys
from typing import Any

from worker_cache._codec.classes import module_name
from worker_cache._errors import UnreadableError


def is_image(value: object) -> bool:
    """True for an `Image` and for Pillow's own subclasses, which `Image.open` returns."""
    module = sys.modules.get("PIL.Image")
    return module is not None and isinstance(value, module.Image) and module_name(type(value)).startswith("PIL.")


def image_fields(image: Any) -> dict[str, Any]:
    pixels = image.tobytes()  # first, because it loads a lazily opened file
    palette = None if image.palette is None else (image.palette.mode, bytes(image.getpalette(None) or ()))
    info = {key: _plain(value) for key, value in image.info.items()}
    return {
        "mode": image.mode,
        "size": tuple(image.size),
        "pixels": pixels,
        "palette": palette,
        "format": image.format,
        "info": info,
    }


def _plain(value: Any) -> Any:
    """Pillow's own kinds of string and fraction, as the builtins that they equal."""
    if type(value) is tuple:
        return tuple(map(_plain, value))
    if not module_name(type(value)).startswith("PIL."):
        return value
    if isinstance(value, str):
        return str(value)
    return float(value) if isinstance(value, numbers.Rational) else value


def build_image(fields: dict[str, Any]) -> Any:
    try:
        from PIL import Image
    except ImportError as error:
        raise UnreadableError("it holds a PIL image. Install pillow.") from error
    width, height = fields["size"]
    if width * height > 8 * len(fields["pixels"]):
        raise ValueError("an image has fewer bytes than its size needs")
    image = Image.frombytes(fields["mode"], (width, height), fields["pixels"])
    if fields["palette"] is not None:
        image.putpalette(fields["palette"][1], fields["palette"][0])
    image.format, image.info = fields["format"], fields["info"]
    return image
