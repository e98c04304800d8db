"""An image file -> pixels of the size that a model takes."""

import io
import math
from contextlib import suppress
from typing import Any, Literal

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from pillow_heif import register_heif_opener
from pydantic import PositiveInt
from torch import Tensor

from clip_disco.config.reading import Settings
from clip_disco.errors import DiscoError

register_heif_opener()

ROUNDING = 1e-6  # how far float arithmetic may push a pixel past a limit
# Pillow also knows documents, video and arrays, and opens EPS by running Ghostscript.
IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "BMP", "GIF", "JPEG2000", "PPM", "TIFF")
LONGEST_ASPECT = 50
NEARLY_BLACK = 2**12  # of 16 bits
DRAFT_MARGIN = 3  # a photo is decoded at a half, a quarter or an eighth, while it stays this much larger than needed
DRAFT_LEAST_SIDE = 224  # so that ordinary data sets are always decoded whole
RESAMPLING = {"bicubic": Image.Resampling.BICUBIC, "bilinear": Image.Resampling.BILINEAR}


class Preprocess(Settings):
    """PIL image -> [C, H, W] floats in [0, 1]. Normalisation happens inside the model."""

    size: tuple[PositiveInt, PositiveInt]
    greyscale: bool = False
    resize: Literal["shortest", "longest", "squash"] = "shortest"
    interpolation: Literal["bicubic", "bilinear"] = "bicubic"
    bits: PositiveInt | None = None  # how many of a 16-bit grey image's are in use

    @property
    def shape(self) -> tuple[int, int, int]:
        return (1 if self.greyscale else 3, *self.size)

    def __call__(self, image: Image.Image) -> Tensor:
        return to_unit_range(self.to_uint8(image))

    def to_uint8(self, image: Image.Image) -> Tensor:
        image = self._fit(_in_mode(_flatten(_upright(image), self.bits), "L" if self.greyscale else "RGB"))
        return torch.from_numpy(np.array(image)).view(*self.size, -1).permute(2, 0, 1)

    def _fit(self, image: Image.Image) -> Image.Image:
        height, width = self.size
        resampling = RESAMPLING[self.interpolation]
        if self.resize == "squash":
            return image.resize((width, height), resampling)
        if self.resize == "longest":
            return ImageOps.pad(image, (width, height), resampling)
        if max(image.size) > LONGEST_ASPECT * min(image.size):  # resizing all of a strip could fill the memory
            return ImageOps.fit(image, (width, height), resampling)
        # Rounded as open_clip rounds, so that the backbone sees the pixels it would see there.
        wide = max(width, image.width * height // image.height)
        high = max(height, image.height * width // image.width)
        left, top = round((wide - width) / 2), round((high - height) / 2)
        return image.resize((wide, high), resampling).crop((left, top, left + width, top + height))


def to_unit_range(pixels: Tensor) -> Tensor:
    return pixels.to(torch.float32, memory_format=torch.contiguous_format) / 255


def check_pixels(images: Tensor) -> None:
    if not isinstance(images, Tensor) or images.ndim != 4 or not images.is_floating_point():
        found = f"{images.dtype} {list(images.shape)}" if isinstance(images, Tensor) else type(images).__name__
        raise DiscoError(f"Expected a [B, C, H, W] tensor of floats in [0, 1], got {found}")
    if images.numel():
        low, high = torch.stack(images.detach().aminmax()).tolist()
        if not (low >= -ROUNDING and high <= 1 + ROUNDING):
            raise DiscoError(
                f"Pixels should lie in [0, 1], but range from {low:.3g} to {high:.3g}. "
                f"Normalisation belongs inside the model."
            )


class TooManyPixels(DiscoError):
    pass


def decode(
    stored: dict[str, Any] | None, preprocess: Preprocess, name: str = "", max_pixels: float = math.inf
) -> Tensor:
    """Read one undecoded `datasets` image, {"bytes": ..., "path": ...}, as uint8 pixels. `name` stands for a path."""
    problem = f"Cannot read the image {(stored and stored['path']) or name}"
    if not stored or not (stored["bytes"] or stored["path"]):
        raise DiscoError(f"{problem}: it is empty")
    try:
        with _opened(stored) as image:
            if image.width * image.height > max_pixels:
                raise Image.DecompressionBombError(f"{image.width} x {image.height} is over {max_pixels:,} pixels")
            image.draft(None, (DRAFT_MARGIN * max(*preprocess.size, DRAFT_LEAST_SIDE),) * 2)  # only JPEG heeds it
            return preprocess.to_uint8(image)
    except Image.DecompressionBombError as error:
        raise TooManyPixels(f"{problem}: {error}") from None
    except Image.UnidentifiedImageError:
        raise DiscoError(f"{problem}: it is none of {', '.join(IMAGE_FORMATS)}") from None
    except MemoryError:
        raise
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise DiscoError(f"{problem}: {error}") from None


def pixel_count(stored: dict[str, Any]) -> int:
    """From the header alone. It is 0 for a file that will not open, of which `decode` says more."""
    with suppress(Exception), _opened(stored) as image:
        return image.width * image.height
    return 0


def _opened(stored: dict[str, Any]) -> Image.Image:
    return Image.open(io.BytesIO(stored["bytes"]) if stored["bytes"] else stored["path"], formats=IMAGE_FORMATS)


def _upright(image: Image.Image) -> Image.Image:
    image.load()
    if (image.format, image.mode) == ("PPM", "I"):  # Pillow holds a PGM file's 16 bits in 32
        return image.convert("I;16")
    # Broken EXIF raises many kinds of error, and says nothing about the pixels, which have just loaded.
    with suppress(Exception):
        if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:  # or it would copy the image for nothing
            return ImageOps.exif_transpose(image)
    return image


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)


def _flatten(image: Image.Image, bits: int | None) -> Image.Image:
    """Handle what `convert` gets wrong: it clips 16-bit values and shows the colour under transparency."""
    key = image.info.get("transparency")
    if image.mode.startswith("I;16"):
        levels = np.asarray(image)
        if bits is None and 0 < levels.max() < NEARLY_BLACK:
            raise DiscoError(
                f"its 16-bit pixels reach only {levels.max()}, which is nearly black. If it has 12 bits, train with "
                f"data.bits=12 or scale it to 16. If it really is that dark, train with data.bits=16."
            )
        every = np.arange(2**16)  # a table, as the image in floats would take four times its memory
        scaled = (every / (2 ** (bits or 16) - 1) * 255).round().clip(max=255)
        return Image.fromarray(np.where(every == key, 255, scaled).astype(np.uint8)[levels])
    if image.mode in ("I", "F"):
        raise DiscoError("32-bit pixels have no fixed range; save it with 8 or 16 bits")
    if isinstance(key, tuple) and max(key) > 255:  # Pillow cuts 16-bit colours to 8 bits, but not their key
        image = image.copy()
        image.info["transparency"] = tuple(level >> 8 for level in key)
    if image.has_transparency_data:
        image, ground = _in_mode(image, "RGBA"), Image.new("RGB", image.size, "white")
        ground.paste(image, mask=image)
        return ground
    return image
