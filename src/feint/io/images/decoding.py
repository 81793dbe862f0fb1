"""Decodes an image file into upright, opaque pixels of 8 or 16 bits per channel.

Pillow truncates 16-bit color to 8 bits, so such files are decoded into a `SixteenBitImage`.
"""

import re
import struct
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.ExifTags import Base as Tag
from PIL.ImageFile import ImageFile
from PIL.TiffImagePlugin import TiffImageFile

from feint.errors import FeintError
from feint.ops.quantization import LEVELS_16_BIT

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"

LUMA_WEIGHTS = (0.299, 0.587, 0.114)  # as in Pillow's convert("L")


@dataclass(frozen=True)
class SixteenBitImage:
    """Implements the part of `PIL.Image.Image` that preprocessing uses."""

    pixels: NDArray[np.uint16]
    """HWC, with 1 or 3 channels."""

    @staticmethod
    def from_levels(levels: NDArray[Any]) -> "SixteenBitImage":
        """Round HW or HWC values on the 0 to 65535 scale, and clip them to it."""
        return SixteenBitImage(np.atleast_3d(np.rint(levels).clip(0, LEVELS_16_BIT)).astype("u2"))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.pixels[..., 0] if self.pixels.shape[2] == 1 else self.pixels, dtype)

    @property
    def size(self) -> tuple[int, int]:
        """The width and the height."""
        return self.pixels.shape[1], self.pixels.shape[0]

    def convert(self, mode: str) -> "SixteenBitImage":
        assert mode == "L"
        return self if self.pixels.shape[2] == 1 else self.from_levels(self.pixels @ LUMA_WEIGHTS)

    def resize(self, size: tuple[int, int], resample: Image.Resampling) -> "SixteenBitImage":
        return self._map_bands(lambda band: band.resize(size, resample))

    def crop(self, box: tuple[int, int, int, int]) -> "SixteenBitImage":
        return self._map_bands(lambda band: band.crop(box))

    def encode_png(self) -> bytes:
        """Encode the image directly, because neither Pillow nor torchvision writes 16-bit RGB."""
        color_type = 0 if self.pixels.shape[2] == 1 else 2
        rows = (b"\0" + row.astype(">u2").tobytes() for row in self.pixels)  # filter type 0
        chunks = {
            b"IHDR": struct.pack(">IIBBBBB", *self.size, 16, color_type, 0, 0, 0),
            b"IDAT": zlib.compress(b"".join(rows), 1),
            b"IEND": b"",
        }
        return PNG_SIGNATURE + b"".join(
            len(data).to_bytes(4) + name + data + zlib.crc32(name + data).to_bytes(4)
            for name, data in chunks.items()
        )

    def _map_bands(self, transform: Callable[[Image.Image], Image.Image]) -> "SixteenBitImage":
        bands = map(Image.fromarray, self.pixels.transpose(2, 0, 1).astype(np.float32, order="C"))
        return self.from_levels(np.dstack([np.asarray(transform(band)) for band in bands]))


DecodedImage = Image.Image | SixteenBitImage


def _has_sixteen_bit_color(image: ImageFile) -> bool:
    """Return whether loading this opened file would drop the low byte of each sample."""
    if image.mode not in ("RGB", "RGBA", "CMYK"):
        return False
    if isinstance(image, TiffImageFile):
        return 16 in image.tag_v2.get(Tag.BitsPerSample, ())
    if image.format not in ("PNG", "PPM") or not image.tile:
        return False
    arguments = image.tile[0].args
    if image.format == "PPM":  # a raw mode alone if maxval is 255, and otherwise both
        return isinstance(arguments, tuple) and arguments[1] > 255
    return ";16" in _get_raw_mode(image)


def _get_raw_mode(image: ImageFile) -> str:
    """Return Pillow's name for the sample layout of an unloaded file, such as "RGB;16B"."""
    arguments = image.tile[0].args
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def _select_sample_byte(image: ImageFile, *, low: bool) -> None:
    """Make an unloaded PNG or TIFF load the low or the high byte of each 16-bit sample.

    Pillow's unpackers keep the high byte, so the opposite byte order yields the low byte.
    """
    is_big_endian = True
    if isinstance(image, TiffImageFile):
        is_big_endian = image.tag_v2.prefix == b"MM"
        if image.tile[0].codec_name == "libtiff":
            is_big_endian = sys.byteorder == "big"
            if (
                image.tag_v2.get(Tag.PlanarConfiguration) == 2
            ):  # libtiff's path ignores the raw mode
                raise FeintError(
                    "a compressed 16-bit TIFF with separate planes, which Pillow truncates to "
                    "8 bits: save it with interleaved channels, or as PNG"
                )
    suffix = ";16B" if is_big_endian != low else ";16L"

    def replace_raw_mode(arguments: Any) -> Any:
        if isinstance(arguments, tuple):
            return replace_raw_mode(arguments[0]), *arguments[1:]
        bands = arguments.partition(";")[0].upper()  # "RGBa" would divide each byte by alpha
        if bands == "LA":  # it has no little-endian unpacker; ARGB puts the low bytes in R and B
            return "ARGB" if low else arguments
        return bands + suffix

    image.tile = [tile._replace(args=replace_raw_mode(tile.args)) for tile in image.tile]


MAX_PIXELS = 100_000_000

# The last three need a Pillow plugin. Without one they count as unreadable, and are not skipped.
IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff"}
    | {".jp2", ".pbm", ".pgm", ".ppm", ".pnm", ".heic", ".heif", ".jxl"}
)

# Image formats that are listed, so that they are counted and named, but never decoded.
UNSUPPORTED_SUFFIXES = frozenset(
    {".dcm", ".dicom", ".ima", ".nii", ".nii.gz", ".nrrd", ".mha", ".fits", ".svs", ".ndpi", ".czi"}
    | {".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2", ".pef", ".srw", ".raw"}
    | {".exr", ".hdr", ".pfm", ".tga", ".pcx", ".dds", ".qoi", ".sgi", ".ras", ".xbm", ".xpm"}
    | {".j2k", ".jpf", ".jpx", ".jxr", ".apng", ".mpo", ".dib", ".psd", ".xcf", ".svg", ".eps"}
)

_TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)
_PNG_METADATA = re.compile(rb"eXIf|(tEX|zTX|iTX)t(XML:com\.adobe\.xmp|(Raw profile type )?exif)")


class Header(NamedTuple):
    size: tuple[int, int]
    """Height and width, after the EXIF orientation is applied."""
    channels: int
    bit_depth: int = 8
    """16 for any image with more than 8 bits per channel, and otherwise 8."""


def get_suffix(name: str) -> str:
    """Return the lower-case extension of a file name, with ".nii.gz" as one extension."""
    name = name.lower()
    return ".nii.gz" if name.endswith(".nii.gz") else name[name.rfind(".") :] * ("." in name)


def is_supported(name: str) -> bool:
    return get_suffix(name) not in UNSUPPORTED_SUFFIXES


def decode_image(path: Path | BytesIO) -> DecodedImage:
    with _open_image(path) as image:
        if _has_sixteen_bit_color(image):
            return _decode_sixteen_bit_color(image, path)
        return normalize_mode(_load_upright(image))


def normalize_mode(image: Image.Image) -> DecodedImage:
    """Composite on white and convert to mode L or RGB, or to 16 bits for high-depth grayscale."""
    if _is_high_depth_gray(image):
        return _convert_high_depth_gray(image)
    mode = "L" if _is_gray(image) else "RGB"
    if not image.has_transparency_data:
        return image.convert(mode)
    background = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(background, image.convert("RGBA")).convert(mode)


def read_header(path: Path | BytesIO) -> Header | None:
    """Describe the result of `decode_image` without decoding. Return None for a corrupt file."""
    try:
        with _open_image(path) as image:
            bit_depth = 16 if _is_high_depth_gray(image) or _has_sixteen_bit_color(image) else 8
            width, height = image.size
            if isinstance(image, TiffImageFile):  # its `size` may already be transposed
                width, height = image.tag_v2[Tag.ImageWidth], image.tag_v2[Tag.ImageLength]
            if _read_orientation(image) in _TRANSPOSING_ORIENTATIONS:
                width, height = height, width
            return Header((height, width), 1 if _is_gray(image) else 3, bit_depth)
    except Exception:  # decode_image reports the cause
        return None


def _load_upright(image: ImageFile) -> ImageFile:
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    return image


def _read_orientation(image: ImageFile) -> int | None:
    """Return the EXIF or XMP orientation that `_load_upright` applies."""
    if image.format == "PNG":
        # Metadata may follow the pixel data, and Pillow has to decode that to reach it.
        if not _has_png_metadata(image):
            return None
        image.load()
    return image.getexif().get(Tag.Orientation)


def _has_png_metadata(image: ImageFile) -> bool:
    """Return whether any PNG chunk holds EXIF or XMP, reading only the chunk headers."""
    assert image.fp is not None
    offset = len(PNG_SIGNATURE)
    while True:
        image.fp.seek(offset)
        start = image.fp.read(32)  # the length, the type and a text chunk's keyword
        if len(start) < 8 or start[4:8] == b"IEND":
            return False
        if _PNG_METADATA.match(start[4:]):
            return True
        offset += int.from_bytes(start[:4]) + 12


@contextmanager
def _open_image(path: Path | BytesIO) -> Iterator[ImageFile]:
    # Pillow detects formats by content, and would run Ghostscript on a renamed EPS file.
    extensions = Image.registered_extensions()
    formats = sorted({extensions[suffix] for suffix in IMAGE_SUFFIXES if suffix in extensions})
    size_error = FeintError(f"larger than the limit of {MAX_PIXELS // 10**6} megapixels")
    # Given a path, Pillow 12.1 memory-maps a rotated TIFF with its sides swapped.
    with path.open("rb") if isinstance(path, Path) else nullcontext(path) as file:
        try:
            image = Image.open(file, formats=formats)
        except Image.DecompressionBombError as error:
            raise size_error from error
        except UnidentifiedImageError as error:
            raise FeintError("corrupt, or in a format that Pillow cannot read") from error
        with image:
            if image.width * image.height > MAX_PIXELS:
                raise size_error
            yield image


def _is_gray(image: Image.Image) -> bool:
    return image.mode != "P" and Image.getmodebase(image.mode) == "L"


def _is_high_depth_gray(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _convert_high_depth_gray(image: Image.Image) -> SixteenBitImage:
    """Scale integer or floating-point grayscale to 16 bits. `convert` would clip it at 255."""
    values = np.asarray(image)
    tags: Any = image.tag_v2 if isinstance(image, TiffImageFile) else {}
    white = (
        1 if image.mode == "F" else 4095 if tags.get(Tag.BitsPerSample) == (12,) else LEVELS_16_BIT
    )
    if not 0 <= values.min() <= values.max() <= white:
        raise FeintError(f"its values run from {values.min()} to {values.max()}, not 0 to {white}")
    levels = values * (LEVELS_16_BIT / white)
    if tags.get(Tag.PhotometricInterpretation) == 0:  # WhiteIsZero: Pillow inverts only 8 bits
        levels = LEVELS_16_BIT - levels
    if "transparency" in image.info:
        levels[values == image.info["transparency"]] = LEVELS_16_BIT
    return SixteenBitImage.from_levels(levels)


def _decode_sixteen_bit_color(image: ImageFile, path: Path | BytesIO) -> SixteenBitImage:
    """Decode the high and low bytes separately. `image` is `path`, opened but not loaded."""
    if image.format == "PPM":
        return _decode_sixteen_bit_ppm(image)
    raw_mode = _get_raw_mode(image)
    _select_sample_byte(image, low=False)
    levels: NDArray[Any] = np.asarray(_load_upright(image), np.float32) * 256
    with _open_image(path) as reopened:
        _select_sample_byte(reopened, low=True)
        low_bytes = np.asarray(_load_upright(reopened))
    levels += low_bytes[..., [0, 0, 0, 2]] if raw_mode == "LA;16B" else low_bytes
    color, fourth_band = levels[..., :3], levels[..., 3:] / LEVELS_16_BIT
    if image.mode == "CMYK":
        color = (LEVELS_16_BIT - color) * (1 - fourth_band)
    elif image.mode == "RGBA":
        is_premultiplied = raw_mode.startswith("RGBa")
        foreground = color if is_premultiplied else color * fourth_band
        color = foreground + LEVELS_16_BIT * (1 - fourth_band)
    elif "transparency" in image.info:
        color[(color == image.info["transparency"]).all(2)] = LEVELS_16_BIT
    return SixteenBitImage.from_levels(color)


def _decode_sixteen_bit_ppm(image: ImageFile) -> SixteenBitImage:
    """Decode the samples as a PGM of three times the width, which Pillow reads in 16 bits."""
    codec_name, _, offset, arguments = image.tile[0]
    assert image.fp is not None
    assert isinstance(arguments, tuple)
    magic_number = "P2" if codec_name == "ppm_plain" else "P5"
    header = f"{magic_number} {3 * image.width} {image.height} {arguments[1]}\n"
    image.fp.seek(offset)
    with Image.open(BytesIO(header.encode() + image.fp.read()), formats=["PPM"]) as samples:
        return SixteenBitImage.from_levels(np.asarray(samples).reshape(image.height, -1, 3))
