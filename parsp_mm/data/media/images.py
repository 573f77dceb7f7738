"""Any picture as upright 8-bit RGB."""

import io
import warnings
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from parsp_mm.data.media.boxes import Size
from parsp_mm.data.media.cache import FileState, as_file, file_state
from parsp_mm.errors import ParspError, first_line

if TYPE_CHECKING:
    from PIL import Image

MAX_PIXELS = 150_000_000
# Pillow hands this one to an interpreter.
NEVER_OPENED = ("EPS",)


def open_image(path: str | Path) -> "Image.Image":
    """Decoded and upright, in its own mode."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    file_state(path)
    too_large = ParspError(f"{path} has more than {MAX_PIXELS:,} pixels; scale it down")
    Image.init()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with Image.open(path, formats=[name for name in Image.ID if name not in NEVER_OPENED]) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise too_large
                return ImageOps.exif_transpose(image)
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise ParspError(f"{path} is empty, damaged, or not in an image format that Pillow reads") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise ParspError(f"{path} is damaged: {first_line(error)}") from error


def load_image(path: str | Path) -> "Image.Image":
    from PIL import Image

    image = open_image(path)
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion clips at 255, which turns a 16-bit picture white.
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        white = 65535 if image.mode.startswith("I") else 1 if values.max() <= 1 else 255
        image = Image.fromarray((values / white * 255).clip(0, 255).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def image_size(path: str | Path) -> Size:
    """Decodes the whole picture once, so that a truncated one is found early."""
    return _image_size(file_state(path))


@lru_cache(maxsize=2**17)
def _image_size(state: FileState) -> Size:
    return open_image(state[0]).size


def image_file(image: "Image.Image") -> Path:
    """A lossless file in the cache."""
    content = io.BytesIO()
    image.save(content, "PNG", compress_level=1)
    return as_file(content.getvalue())


def mirrored_file(path: str | Path) -> Path:
    from PIL import ImageOps

    return image_file(ImageOps.mirror(load_image(path)))
