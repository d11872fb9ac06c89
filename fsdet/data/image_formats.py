"""Which files are images, and opening them. The content decides the format, not the suffix."""

from functools import cache
from io import BytesIO
from pathlib import Path

from PIL import Image, ImageFile, UnidentifiedImageError

from fsdet.utils.errors import UserError

# Labelling tools open these, so a label means one of them before its twin in another format.
COMMON_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".gif"}
HEIF_SUFFIXES = {".heic", ".heif", ".hif"}
IMAGE_SUFFIXES = {
    *COMMON_SUFFIXES,
    *HEIF_SUFFIXES,
    *(".avif", ".jp2", ".j2k", ".j2c", ".jpc", ".jpf", ".jpx", ".jpe", ".mpo", ".apng"),
    *(".pbm", ".pgm", ".ppm", ".pnm", ".pfm", ".tga", ".pcx", ".qoi", ".dib", ".psd"),
}
# Several raw formats are TIFF containers, of which Pillow would decode only the preview.
UNSUPPORTED_SUFFIXES = {
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2", ".pef", ".srw", ".raw"),
    *(".jxl", ".exr", ".hdr", ".dcm", ".svg", ".eps"),
}
ARCHIVE_SUFFIXES = {".zip", ".tar", ".gz", ".tgz", ".xz", ".bz2", ".7z", ".rar"}
TEXT_SUFFIXES = {".txt", ".xml", ".json", ".csv", ".yaml", ".yml", ".names", ".labels", ".md"}

FREQUENT_FORMATS = ("JPEG", "PNG", "BMP")  # Pillow opens these without importing its other plugins
# Pillow hands EPS to Ghostscript, and decodes no pixels of the others.
EXCLUDED_FORMATS = {"EPS", "WMF", "BUFR", "GRIB", "HDF5", "MPEG", "IPTC"}
DECODING_ERRORS = (OSError, ValueError, SyntaxError, EOFError, RuntimeError)


def is_image_file(path: Path) -> bool:
    """Return whether `path` has an image's suffix, or an unknown suffix and an image's header."""
    suffix = path.suffix.lower()
    if suffix in IMAGE_SUFFIXES:
        return True
    if suffix in TEXT_SUFFIXES or suffix in UNSUPPORTED_SUFFIXES or not path.is_file():
        return False
    try:
        open_image(path).close()
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        return True  # reading it reports the limit
    except DECODING_ERRORS:
        return False
    return True


def open_image(path: Path, content: bytes | None = None) -> ImageFile.ImageFile:
    """Read the header of the image at `path`, or in `content`. The caller closes the result."""
    file = path if content is None else BytesIO(content)
    if path.suffix.lower() in UNSUPPORTED_SUFFIXES:
        raise UserError(describe_unsupported(path))
    try:
        return Image.open(file, formats=FREQUENT_FORMATS)
    except UnidentifiedImageError:
        pass
    try:
        return Image.open(file, formats=_list_all_formats())
    except UnidentifiedImageError:
        return _open_heif(file)


def get_format_name(path: Path) -> str:
    """Return the format that the suffix of `path` claims, such as HEIC."""
    return path.suffix.removeprefix(".").upper() or "an image"


def describe_unsupported(path: Path) -> str:
    """Return the message for a file at `path` with one of UNSUPPORTED_SUFFIXES."""
    return f"{path} has the unsupported format {get_format_name(path)}. Convert it to PNG or JPEG."


def describe_archive(path: Path) -> str:
    """Return the message for a file at `path` with one of ARCHIVE_SUFFIXES."""
    return f"{path} is a {path.suffix[1:].lower()} archive. Extract it, and give the directory."


@cache
def _list_all_formats() -> list[str]:
    Image.init()
    return [name for name in Image.ID if name not in EXCLUDED_FORMATS]


def _open_heif(file: Path | BytesIO) -> ImageFile.ImageFile:
    """Open `file` without registering the plugin, which would change the host program's Pillow."""
    import pillow_heif

    if isinstance(file, BytesIO):
        file.seek(0)
    if not pillow_heif.is_supported(file):
        raise UnidentifiedImageError("its header is that of no known image format")
    image: ImageFile.ImageFile = pillow_heif.HeifImageFile(file)
    max_pixels = 2 * (Image.MAX_IMAGE_PIXELS or 0)  # as `Image.open` applies it
    if 0 < max_pixels < image.width * image.height:
        image.close()
        raise Image.DecompressionBombError(f"the limit is {max_pixels} pixels")
    return image
