"""Decoding and encoding JPEG, PNG, GIF, BMP and WebP files that are held in strings.

JPEG goes through simplejpeg, since Pillow cannot select the fast transform that is TensorFlow's
default, and pixels would differ by a few levels.
"""

from __future__ import annotations

import contextlib
import io
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from repertory.errors import Error, InvalidArgumentError, UnimplementedError
from repertory.graph.op import register
from repertory.graph.tensors import FLOAT32, INT32, STRING, Array, ArrayNamespace, DType
from repertory.kernels.extras import NeedsExtra
from repertory.kernels.layout import check_rank, index_types, read_scalar, read_vector
from repertory.mailbox.breathing import breathe

MAX_IMAGE_VALUES = 2**29
"""A file of a few bytes can claim any size, so this is checked before decoding."""

_UINT8, _UINT16 = np.dtype("uint8"), np.dtype("uint16")
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "WEBP")
_CHANNELS = {
    "JPEG": (1, 3),
    "PNG": (1, 2, 3, 4),
    "GIF": (3,),
    "BMP": (3, 4),
    "WEBP": (3, 4),
}
_GREY_WEIGHTS = np.array([9797, 19234, 3737])  # libpng's, in 32768ths.
_PNG_DEPTH_OFFSET = 24
_DECODE = "contents: string -> image: uint8"


@contextlib.contextmanager
def _opened(data: bytes) -> Iterator[Any]:
    """Decoders report a damaged file with exceptions of many types."""
    from PIL import Image, UnidentifiedImageError

    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            yield image
    except (Error, MemoryError):
        raise
    except UnidentifiedImageError:
        raise InvalidArgumentError(
            f"These {len(data)} bytes, which start with {data[:12]!r}, are not a JPEG, PNG, GIF, "
            "BMP or WebP image. Pass the contents of the file."
        ) from None
    except Exception as damage:
        raise InvalidArgumentError(f"Cannot decode the image: {damage}") from None


def _format_of(image: Any) -> str:
    return "JPEG" if image.format == "MPO" else str(image.format)  # As many cameras save.


def _own_channels(image: Any) -> int:
    if _format_of(image) in ("JPEG", "GIF"):
        return 1 if image.mode == "L" and image.format != "GIF" else 3
    has_alpha = image.has_transparency_data
    if image.mode in ("1", "L", "LA", "I", "I;16"):
        return 2 if image.mode == "LA" else 1
    return 4 if has_alpha and image.mode != "RGB" else 3


def _pixels(image: Any, channels: int) -> Array:
    """The current frame, in 8 bits or, if it is deep grey, in 16."""
    if image.mode in ("I", "I;16"):
        grey = np.asarray(image, _UINT16)
        alpha = [np.full_like(grey, 65535)] * (1 - channels % 2)
        return np.stack([grey] * (1 if channels < 3 else 3) + alpha, axis=-1)
    if channels == 3 and not image.has_transparency_data:
        return np.asarray(image.convert("RGB"))
    pixels = np.asarray(image.convert("RGBA"))
    if image.format == "GIF":  # What is clear is black.
        return pixels[..., :3] * (pixels[..., 3:] > 0)
    if channels >= 3:
        return pixels[..., :channels]
    grey = (pixels[..., :3] @ _GREY_WEIGHTS >> 15).astype(_UINT8)
    return np.stack([grey, pixels[..., 3]][:channels], axis=-1)


class _ImageFile(NeedsExtra):
    extra = "images"
    differentiable = False


@register("DecodeJpeg DecodeGif DecodeBmp", _DECODE)
@register("DecodeAndCropJpeg", "contents: string, crop_window: int32 -> image: uint8")
@register("DecodePng", "contents: string -> image: dtype", dtype={_UINT8, _UINT16})
@register("DecodeWebP", "contents: string -> image: dtype", dtype={_UINT8})
@register("DecodeImage", "contents: string -> image: dtype", dtype={_UINT8, _UINT16, FLOAT32})
class Decode(_ImageFile):
    """As in TensorFlow, the bytes decide the format, and the op's name only the rank."""

    channels: int = 0
    dtype: DType = _UINT8
    expand_animations: bool = True
    ratio: int = 1
    fancy_upscaling: bool = True
    try_recover_truncated: bool = False
    acceptable_fraction: float = 1.0
    dct_method: str = ""
    data_dependent = True
    infers_partially = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if self.ratio not in (1, 2, 4, 8):
            raise InvalidArgumentError(f"ratio must be 1, 2, 4 or 8, not {self.ratio}")
        if self.dct_method not in ("", "INTEGER_FAST", "INTEGER_ACCURATE"):
            raise InvalidArgumentError(f"Unknown dct_method {self.dct_method!r}")

    def infer(self, *inputs: Any) -> Any:
        name, frame = self.definition.name, (None, None, self.channels or None)
        if name == "DecodeImage" and self.expand_animations:
            return None
        return (None, *frame) if name in ("DecodeGif", "DecodeWebP") else frame

    def kernel(self, xp: ArrayNamespace, contents: Array, *window: Array) -> Array:
        data = read_scalar(contents, "contents")
        with _opened(data) as image:
            kind = _format_of(image)
            channels = self.channels or _own_channels(image)
            if self.channels not in (0, *_CHANNELS[kind]):
                raise InvalidArgumentError(
                    f"A {kind} image can have {_CHANNELS[kind]} channels, not {channels}"
                )
            count = self._frame_count(image, kind)
            shape = (count or 1, image.height, image.width, channels)
            if math.prod(shape) > MAX_IMAGE_VALUES:
                raise InvalidArgumentError(
                    f"An image of shape {list(shape)} has over {MAX_IMAGE_VALUES} values"
                )
            if kind == "PNG":
                self._check_depth(image, data)
            if kind == "JPEG":
                frames = self._jpeg(image, data, channels)[None]
            else:
                frames = np.stack([self._frame(image, n, channels) for n in range(shape[0])])
        frames = self._converted(frames, kind)
        return frames if count else _cropped(frames[0], *window)

    def _frame_count(self, image: Any, kind: str) -> int:
        """Zero if the result has no axis of frames."""
        name = self.definition.name
        held = getattr(image, "n_frames", 1) if kind in ("GIF", "WEBP") else 1
        if name in ("DecodeGif", "DecodeWebP"):
            return held
        if name == "DecodeImage":
            return held if self.expand_animations and kind in ("GIF", "WEBP") else 0
        if held > 1:
            raise InvalidArgumentError(f"{name} cannot give {held} frames; use DecodeImage")
        return 0

    def _check_depth(self, image: Any, data: bytes) -> None:
        if data[_PNG_DEPTH_OFFSET] == 16 and image.mode[0] != "I" and self.dtype != _UINT8:
            raise UnimplementedError("A 16-bit PNG in colour can be decoded only to uint8")

    def _frame(self, image: Any, number: int, channels: int) -> Array:
        breathe()
        image.seek(number)
        return _pixels(image, channels)

    def _jpeg(self, image: Any, data: bytes, channels: int) -> Array:
        import simplejpeg

        is_inked = image.mode == "CMYK" and channels == 3
        # It takes the least scale that gives these sides, which for a tiny image is not the whole.
        height, width = (-(-side // self.ratio) * (self.ratio > 1) for side in image.size[::-1])
        pixels = simplejpeg.decode_jpeg(
            data,
            "CMYK" if is_inked else "RGB" if channels == 3 else "GRAY",
            fastdct=self.dct_method != "INTEGER_ACCURATE",
            fastupsample=not self.fancy_upscaling,
            min_height=height,
            min_width=width,
            strict=not (self.try_recover_truncated or _is_whole_jpeg(data)),
        )
        if not is_inked:
            return pixels
        light = (pixels if "adobe" in image.info else 255 - pixels).astype(_UINT16)
        return (light[..., :3] * light[..., 3:] // 255).astype(_UINT8)

    def _converted(self, pixels: Array, kind: str) -> Array:
        if pixels.dtype == self.dtype:
            return pixels
        if self.dtype == FLOAT32:
            return pixels * np.float32(1 / np.iinfo(pixels.dtype).max)
        if self.dtype == _UINT8:
            return (pixels >> 8).astype(_UINT8)
        return pixels * np.uint16(257 if kind == "PNG" else 256)


def _is_whole_jpeg(data: bytes) -> bool:
    """Whether its last scan ends. Stray bytes between markers are common, and do no harm."""
    return data.rfind(b"\xff\xd9") > data.rfind(b"\xff\xda")


def _cropped(image: Array, window: Array | None = None) -> Array:
    if window is None:
        return image
    top, left, height, width = box = read_vector(window, "crop_window")
    crop = image[top : top + height, left : left + width]
    if min(top, left) < 0 or not crop.size or crop.shape[:2] != (height, width):
        raise InvalidArgumentError(f"The window {box} is not inside an image of {image.shape}")
    return crop


@register(
    "ExtractJpegShape", "contents: string -> image_shape: output_type", **index_types("output_type")
)
class JpegShape(_ImageFile):
    output_type: DType = INT32

    def infer(self, contents: Any) -> tuple[int]:
        return (3,)

    def kernel(self, xp: ArrayNamespace, contents: Array) -> Array:
        with _opened(read_scalar(contents, "contents")) as image:
            if _format_of(image) != "JPEG":
                raise InvalidArgumentError(f"Expected a JPEG image, not a {image.format}")
            return np.array([image.height, image.width, len(image.getbands())], self.output_type)


def _saved(pixels: Array, kind: str, **options: Any) -> bytes:
    from PIL import Image

    if pixels.ndim != 3 or not pixels.size or pixels.shape[2] not in _CHANNELS[kind]:
        raise InvalidArgumentError(
            f"A {kind} image needs a height, a width and {_CHANNELS[kind]} channels, not shape "
            f"{list(pixels.shape)}"
        )
    file = io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(file, kind, **options)
    return file.getvalue()


@register("EncodePng", "image: T -> contents: string", T={_UINT8, _UINT16})
class EncodePng(_ImageFile):
    compression: int = -1
    T: DType = _UINT8

    def infer(self, images: Any) -> Any:
        check_rank(images.shape, 3, "image")
        return images.shape[:-3]

    def kernel(self, xp: ArrayNamespace, images: Array) -> Array:
        files = np.empty(self.infer(images), STRING)
        if self.T == _UINT16 and images.shape[-1] != 1:
            raise UnimplementedError("A 16-bit PNG can be encoded only in grey")
        for index in np.ndindex(files.shape):
            breathe()
            files[index] = _saved(images[index], "PNG", compress_level=self.compression)
        return files


@register("EncodeJpeg", "image: uint8 -> contents: string", format={"", "grayscale", "rgb"})
@register("EncodeJpegVariableQuality", "images: uint8, quality: int32 -> contents: string")
class EncodeJpeg(_ImageFile):
    format: str = ""
    quality: int = 95
    progressive: bool = False
    optimize_size: bool = False
    chroma_downsampling: bool = True
    density_unit: str = "in"
    x_density: int = 300
    y_density: int = 300
    xmp_metadata: bytes = b""

    def infer(self, image: Any, *quality: Any) -> tuple[()]:
        return ()

    def kernel(self, xp: ArrayNamespace, image: Array, *given: Array) -> Array:
        quality = read_scalar(given[0], "quality") if given else self.quality
        if not 0 <= quality <= 100:
            raise InvalidArgumentError(f"quality must be in [0, 100], not {quality}")
        if self.format and image.shape[-1:] != (3 if self.format == "rgb" else 1,):
            raise InvalidArgumentError(f"An image of shape {image.shape} is not {self.format}")
        per_inch = 2.54 if self.density_unit == "cm" else 1
        file = _saved(
            image,
            "JPEG",
            quality=quality,
            progressive=self.progressive,
            optimize=self.optimize_size,
            subsampling="4:2:0" if self.chroma_downsampling and image.shape[-1:] == (3,) else 0,
            dpi=(self.x_density * per_inch, self.y_density * per_inch),
            xmp=self.xmp_metadata,
        )
        return np.array(file, STRING)
