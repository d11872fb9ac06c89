"""Decoding images, always to upright 8-bit RGB."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

from fsdet.data.bit_depth import scale_to_uint8
from fsdet.data.image_formats import (
    ARCHIVE_SUFFIXES,
    DECODING_ERRORS,
    describe_archive,
    get_format_name,
    open_image,
)
from fsdet.utils.errors import UserError

TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height
# In other formats the further frames are previews, layers or depth maps.
MULTI_PAGE_FORMATS = ("TIFF", "GIF", "PNG", "WEBP", "AVIF", "DCX")
THUMBNAIL_SIDE = 16
JPEG_END_MARKER = b"\xff\xd9"


class ImageHeader(NamedTuple):
    width: int  # upright
    height: int
    orientation: int = 1  # EXIF's, from 1 to 8
    page_count: int = 1

    @property
    def stored_size(self) -> tuple[int, int]:
        """The width and height before the EXIF orientation is applied."""
        if self.orientation in TRANSPOSING_ORIENTATIONS:
            return self.height, self.width
        return self.width, self.height

    def list_warnings(self, path: Path) -> list[str]:
        """Return what a user should know about how the image at `path` is read."""
        if self.page_count == 1:
            return []
        return [
            f"{path.name} has {self.page_count} pages or frames. Only the first, page 1, is used."
        ]


@contextmanager
def _open_or_explain(path: Path, content: bytes | None = None) -> Iterator[ImageFile.ImageFile]:
    format_name = get_format_name(path)
    try:
        with open_image(path, content) as image:
            format_name = image.format or format_name
            yield image
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise UserError(f"{path} has too many pixels ({error}). Cut it into parts.") from error
    except (*DECODING_ERRORS, cv2.error) as error:
        if path.suffix.lower() in ARCHIVE_SUFFIXES:
            raise UserError(describe_archive(path)) from error
        raise UserError(
            f"{path} cannot be decoded as {format_name} ({str(error).strip()}). "
            "Replace or remove it."
        ) from error


def read_header(path: Path) -> ImageHeader:
    """Return the size and orientation of the image at `path`, without decoding its pixels."""
    with _open_or_explain(path) as image:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        orientation = int(orientation) if orientation in range(1, 9) else 1
        width, height = image.size
        # Pillow already reports a TIFF's upright size.
        if orientation in TRANSPOSING_ORIENTATIONS and image.format != "TIFF":
            width, height = height, width
        page_count = getattr(image, "n_frames", 1) if image.format in MULTI_PAGE_FORMATS else 1
        return ImageHeader(width, height, orientation, page_count)


def read_image(path: Path, content: bytes | None = None) -> Image.Image:
    """Decode the first page of the image at `path`. Raises UserError if that fails.

    If `content` is given, it is decoded instead, and `path` only names it in messages.
    """
    with _open_or_explain(path, content) as image:
        # Pillow drops the low byte of 16-bit color, where a 12-bit camera keeps its contrast.
        if image.format in ("PNG", "TIFF") and _is_16_bit_color(image):
            image.load()  # unlike OpenCV, it reports truncation
            flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_ANYDEPTH
            encoded = np.frombuffer(content or path.read_bytes(), np.uint8)
            pixels = np.asarray(cv2.imdecode(encoded, flags))
            return Image.fromarray(scale_to_uint8(pixels))
        try:
            image.load()
        except OSError:
            if image.format in ("JPEG", "MPO"):
                complete = _complete_jpeg(content or path.read_bytes())
                if complete is not None:
                    return convert_to_upright_rgb(complete)
            raise
        return convert_to_upright_rgb(image)


def _is_16_bit_color(image: ImageFile.ImageFile) -> bool:
    return image.mode in ("RGB", "RGBA") and ";16" in str(image.tile)


def _complete_jpeg(content: bytes) -> Image.Image | None:
    """Decode a JPEG that lacks only its end marker. Returns None if pixels are missing too.

    libjpeg invents missing pixels silently, so the result must not depend on the bytes appended.
    """
    content = content.removesuffix(b"\xff")
    first, second = (
        Image.open(BytesIO(content + padding + JPEG_END_MARKER), formats=["JPEG"])
        for padding in (b"", bytes(range(85, 213)))
    )
    return first if first.tobytes() == second.tobytes() else None


def convert_to_upright_rgb(image: Image.Image) -> Image.Image:
    """Return a copy of `image` in 8-bit RGB, with its EXIF orientation applied."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(scale_to_uint8(np.asarray(image)))
    if image.has_transparency_data:
        # On white, as viewers show it: the color under a transparent pixel is arbitrary.
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def compute_fingerprints(path: Path) -> tuple[str, bytes]:
    """Return the pixel digest of the image at `path`, and the bytes of a tiny thumbnail."""
    image = read_image(path)
    thumbnail = image.resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BOX)
    return compute_pixel_digest(image), thumbnail.tobytes()


def compute_pixel_digest(image: Image.Image) -> str:
    """Return a digest of the pixels of `image`, independent of its file's format and metadata."""
    return f"{image.width}x{image.height}-{hashlib.sha256(image.tobytes()).hexdigest()[:32]}"


def read_unchanged_image(path: Path, pixel_digest: str) -> Image.Image:
    """Read `path`, and raise UserError if it no longer has `pixel_digest`, unless that is empty.

    Caches and run directories are named by the digests that the data check took.
    """
    image = read_image(path)
    if pixel_digest and compute_pixel_digest(image) != pixel_digest:
        raise UserError(f"{path} changed after the data were checked. Run the command again.")
    return image
