import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image, ImageOps

from fsdet.data.image_io import compute_fingerprints, read_header, read_image
from fsdet.inference.inputs import convert_to_image
from fsdet.inference.sources import find_inputs
from fsdet.utils.errors import UserError
from helpers import create_noise_image

RAMP = np.tile(np.arange(256, dtype=np.uint8), (8, 1))


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "avif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_exif_orientation_is_read_upright(tmp_path, suffix, orientation):
    stored = Image.new("RGB", (64, 32))
    stored.paste("white", (0, 0, 16, 16))
    stored.getexif()[ExifTags.Base.Orientation] = orientation
    path = tmp_path / f"photo.{suffix}"
    stored.save(path, exif=stored.getexif())
    expected = ImageOps.exif_transpose(stored)
    assert read_header(path) == (*expected.size, orientation, 1)
    assert np.array_equal(np.asarray(read_image(path)) > 127, np.asarray(expected) > 127)


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGBA", "CMYK"])
def test_every_mode_is_converted_to_rgb(tmp_path, mode):
    Image.fromarray(RAMP).convert(mode).save(tmp_path / "ramp.tif")
    assert np.array_equal(read_image(tmp_path / "ramp.tif"), np.dstack([RAMP] * 3))


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("white", [255, 4095, 65535])
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_16_bit_images_keep_contrast(tmp_path, suffix, white, channels):
    values = (RAMP * (white / 255)).round().astype(np.uint16)
    planes = {1: [values], 3: [values * 0, values, values]}
    planes[4] = [*planes[3], np.full_like(values, 65535)]
    cv2.imwrite(str(tmp_path / f"deep.{suffix}"), np.dstack(planes[channels]))
    expected = np.dstack([RAMP, RAMP, RAMP * (channels == 1)])
    assert np.array_equal(read_image(tmp_path / f"deep.{suffix}"), expected)


@pytest.mark.parametrize(
    ("dtype", "low", "high", "no_data"),
    [
        (np.uint16, 51300, 52100, 0),
        (np.uint16, 7000, 7100, 65535),
        (np.float32, -22, -4, np.nan),
        (np.float32, 0.001, 0.02, -9999),
        (np.int32, -300, 40, -32768),
    ],
)
def test_narrow_or_negative_range_is_stretched(tmp_path, dtype, low, high, no_data):
    pixels = np.tile(np.linspace(low, high, 256), (80, 1)).astype(dtype)
    pixels[0, :4] = no_data
    Image.fromarray(pixels).save(tmp_path / "a.tif")
    image = read_image(tmp_path / "a.tif")
    ramp = np.asarray(image)[-1, :, 0].astype(int)
    assert ramp[-1] - ramp[0] >= 127 and (np.diff(ramp) >= 0).all()
    assert convert_to_image(pixels) == image


@pytest.mark.parametrize("image_format", ["AVIF", "HEIF", "JPEG2000", "PPM", "TGA", "QOI"])
@pytest.mark.parametrize("name", ["a.jpg", "a.unknown"])
def test_format_is_detected_from_content(tmp_path, image_format, name):
    image = Image.fromarray(np.tile(RAMP, (8, 1))).convert("RGB")
    if image_format == "HEIF":
        pillow_heif.from_pillow(image).save(tmp_path / name)
    else:
        image.save(tmp_path / name, image_format)
    assert find_inputs([tmp_path]) == {name: tmp_path / name}
    np.testing.assert_allclose(read_image(tmp_path / name), image, atol=8)
    assert "HEIF" not in Image.OPEN


def test_skipped_and_undecodable_files_are_reported_with_format(tmp_path, capsys):
    for name in ("a.HEIC", "b.dng"):
        (tmp_path / name).write_bytes(b"\0\0\0\x18ftypheic" + bytes(200))
    assert list(find_inputs([tmp_path])) == ["a.HEIC"]
    assert "b.dng: DNG is not a supported" in capsys.readouterr().err
    with pytest.raises(UserError, match="cannot be decoded as HEIC"):
        read_image(tmp_path / "a.HEIC")


def test_multi_page_image_reads_first_page_and_warns(tmp_path):
    path = tmp_path / "a.tif"
    create_noise_image(0).save(path, save_all=True, append_images=[create_noise_image(1)])
    assert read_image(path).tobytes() == create_noise_image(0).tobytes()
    assert "has 2 pages" in read_header(path).list_warnings(path)[0]


@pytest.mark.parametrize("progressive", [False, True])
def test_jpeg_without_end_marker_is_read_unless_pixels_are_missing(tmp_path, progressive):
    path = tmp_path / "a.jpg"
    create_noise_image().save(path, progressive=progressive)
    expected = read_image(path).tobytes()
    content = path.read_bytes()
    for missing_bytes in (1, 2):
        path.write_bytes(content[:-missing_bytes])
        assert read_image(path).tobytes() == expected
    for missing_bytes in range(10, 500, 35):
        path.write_bytes(content[:-missing_bytes])
        with pytest.raises(UserError, match="cannot be decoded as JPEG"):
            read_image(path)


def test_transparency_is_composited_on_white(tmp_path):
    image = Image.new("RGBA", (2, 1), (0, 0, 0, 0))
    image.putpixel((0, 0), (0, 0, 0, 255))
    image.save(tmp_path / "ink.png")
    assert np.asarray(read_image(tmp_path / "ink.png")).tolist() == [[[0] * 3, [255] * 3]]


@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
@pytest.mark.parametrize("fraction", [0, 0.01, 0.7])
def test_truncated_image_error_names_file(tmp_path, image_format, fraction):
    path = tmp_path / "truncated.jpg"
    create_noise_image().save(path, image_format)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * fraction)])
    with pytest.raises(UserError, match=r"truncated\.jpg"):
        read_image(path)


def test_digest_depends_only_on_pixels(tmp_path):
    for name, seed in (("a.png", 0), ("b.bmp", 0), ("c.png", 1)):
        create_noise_image(seed).save(tmp_path / name)
    first, copy, other = map(compute_fingerprints, sorted(tmp_path.iterdir()))
    assert first == copy != other
