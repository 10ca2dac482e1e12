"""Image and audio files, spectrograms, and warped images."""

import io
import wave

import numpy as np
from PIL import ExifTags, Image

from repertory.graph.tensors import as_tensor
from tests.ops.case import REFUSED, Case
from tests.ops.samples import draw, flags


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def decoding(name, data, **attrs):
    return Case(name, [as_tensor(data)], attrs)


def decoders(rng):
    pixels = draw(rng, (19, 26, 4), np.uint8, 0, 51)
    clear = Image.fromarray(pixels)
    colour, grey = clear.convert("RGB"), clear.convert("L")
    jpeg = saved(colour, "JPEG")
    for data in (jpeg, saved(grey, "JPEG"), saved(colour, "JPEG", progressive=True, subsampling=0)):
        for channels in (0, 1, 3):
            yield decoding("DecodeJpeg", data, channels=channels)
        yield decoding("ExtractJpegShape", data)
    for attrs in (
        {"dct_method": "INTEGER_ACCURATE"},
        {"fancy_upscaling": False},
        {"channels": 4},
        *({"ratio": ratio} for ratio in (2, 3, 4, 8)),
    ):
        yield decoding("DecodeJpeg", jpeg, **attrs)
    yield decoding("DecodeJpeg", saved(colour.crop((0, 0, 3, 2)), "JPEG"))
    turned = Image.Exif()
    turned[ExifTags.Base.Orientation] = 6  # TensorFlow pays no heed to it.
    yield decoding("DecodeJpeg", saved(colour, "JPEG", exif=turned))
    yield decoding("DecodeJpeg", jpeg[:-2] + b"\0\0\0\xff\xd9trailer")
    for window in ([0, 0, 19, 26], [3, 2, 9, 24], [3, 2, 17, 1], [0, 0, 0, 1]):
        yield Case("DecodeAndCropJpeg", [as_tensor(jpeg), np.int32(window)])

    deep = Image.fromarray(draw(rng, (5, 6), np.uint16, 0, 13000))
    kinds = [clear, colour, grey, clear.convert("LA"), colour.quantize(9), grey.convert("1"), deep]
    pngs = [saved(image, "PNG") for image in kinds]
    pngs += [saved(colour.quantize(9), "PNG", transparency=2), saved(grey, "PNG", transparency=99)]
    pngs += [saved(colour, "PNG", transparency=colour.getpixel((0, 0)))]
    for data in pngs:
        # With under 8 bits a pixel, TensorFlow's opaque alpha is not 255.
        for channels in (0, 1, 3) if data in pngs[4:6] else (0, 1, 3, 4):
            yield decoding("DecodePng", data, channels=channels)
        yield decoding("DecodePng", data, dtype=np.uint16)
    frames = {"save_all": True, "append_images": [colour.rotate(180).quantize(7)]}
    gif, film = saved(colour, "GIF"), saved(colour.quantize(5), "GIF", **frames)
    bmp, webp = saved(colour, "BMP"), saved(colour, "WEBP", lossless=True)
    for data in (jpeg, pngs[0], pngs[6], gif, film, bmp, webp):
        for dtype in (np.uint8, np.uint16, np.float32)[: 1 if data is webp else 3]:
            yield decoding("DecodeImage", data, dtype=dtype)
        yield decoding("DecodeImage", data, channels=3, expand_animations=False)
    for data in (pngs[1], gif, film):
        yield decoding("DecodeJpeg", data)
        yield decoding("DecodeGif", data)
    for data in (bmp, saved(grey, "BMP")):
        for channels in (0, 1, 3, 4):
            yield decoding("DecodeBmp", data, channels=channels)
    yield decoding("DecodeWebP", webp)
    yield decoding("DecodeImage", saved(colour, "WEBP"))
    yield decoding("DecodeImage", saved(clear, "WEBP", lossless=True))
    yield decoding("DecodeImage", saved(clear, "BMP"))
    yield decoding("DecodeImage", saved(colour.quantize(9), "GIF", transparency=2))
    yield decoding("DecodeJpeg", saved(colour.convert("CMYK"), "JPEG"), channels=3)
    for data in (b"", b"not an image", jpeg[:700], jpeg[:40], pngs[0][:300], gif[:900], [jpeg]):
        yield decoding("DecodeImage", data)
    yield decoding("ExtractJpegShape", pngs[0])

    for channels in (1, 2, 3, 4):
        yield Case(through_png, [pixels[..., :channels]])
    yield Case(through_png, [np.asarray(deep)[..., None]], {"dtype": np.uint16})
    for channels in (1, 3):
        for attrs in ({}, {"quality": 30, "chroma_downsampling": False, "progressive": True}):
            yield Case(through_jpeg, [pixels[..., :channels]], attrs)
    yield Case(through_jpeg, [pixels[..., :3], np.int32(60)])
    for name in ("EncodeJpeg", "EncodePng"):
        yield Case(name, [pixels[..., 0]])
    yield Case("EncodeJpeg", [pixels])


def through_png(ops, image, **attrs):
    return ops.DecodePng(ops.EncodePng(image), **attrs)


def through_jpeg(ops, image, *quality, **attrs):
    encode = ops.EncodeJpegVariableQuality if quality else ops.EncodeJpeg
    return ops.DecodeJpeg(encode(image, *quality, **attrs))


def wav(samples):
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setparams((samples.shape[1], samples.itemsize, 8000, len(samples), "NONE", ""))
        file.writeframes(samples.tobytes())
    return buffer.getvalue()


def audio(rng):
    stereo = wav(draw(rng, (9, 2), np.int16, -6000, 6000))
    for channels, samples in ((-1, -1), (1, 4), (3, 12)):
        yield decoding("DecodeWav", stereo, desired_channels=channels, desired_samples=samples)
    for data in (b"", stereo[:30], stereo[:-4], wav(np.zeros((4, 1), np.uint8))):
        yield decoding("DecodeWav", data)
    signal = draw(rng, (90, 2), high=1.2)
    yield Case("EncodeWav", [signal[:9], np.int32(44100)])
    for size, stride in ((16, 8), (25, 7), (90, 1), (91, 1), (1, 1)):
        for mode in flags("magnitude_squared"):
            attrs = mode | {"window_size": size, "stride": stride}
            yield Case("AudioSpectrogram", [signal], attrs, gradient=False)
    spectrogram = draw(rng, (2, 3, 257), low=0)
    narrow = {"filterbank_channel_count": 9, "dct_coefficient_count": 9}
    for rate, attrs in (
        (16000, {}),
        (8000, narrow | {"lower_frequency_limit": 0.0}),
        (44100, {"upper_frequency_limit": 7600.0}),
        (16000, {"dct_coefficient_count": 41}),
    ):
        yield Case("Mfcc", [spectrogram, np.int32(rate)], attrs, atol=1e-4, gradient=False)
    yield Case("Mfcc", [spectrogram, np.int32(4000)], expected=REFUSED)


def warps(rng):
    x, size = draw(rng, (2, 5, 6, 2)), np.int32([7, 4])
    transforms = np.float32(
        [[0.8, -0.6, 2.1, 0.6, 0.8, -1.3, 0, 0], [3.1, 1.7, -9.2, -2.2, 2.9, 0.4, 0.02, -0.1]]
    )
    for interpolation in ("NEAREST", "BILINEAR"):
        for fill_mode in ("CONSTANT", "NEAREST", "REFLECT", "WRAP"):
            attrs = {"interpolation": interpolation, "fill_mode": fill_mode}
            for images in (x, x[:, :1, :2], draw(rng, x.shape, np.uint8, 0, 50)):
                inputs = [images, transforms, size, np.float32(7)]
                yield Case("ImageProjectiveTransformV3", inputs, attrs, gradient=(0, 3))
        for given in (transforms[:1], transforms[[0, 1, 1]], transforms[:, :6]):
            yield Case("ImageProjectiveTransformV2", [x, given, size], attrs, gradient=(0,))
    vanishing = np.float32([[1, 0, 0.5, 0, 1, 0, -0.5, 0]])
    yield Case("ImageProjectiveTransformV2", [x, vanishing, size], attrs, gradient=False)
    offsets = np.float32([[0.3, 0.6], [-0.7, 2.4]])
    for mode in flags("centered", "normalized"):
        attrs = mode | {"noise": "zero", "uniform_noise": False}
        yield Case("ExtractGlimpseV2", [x, np.int32([3, 2]), offsets], attrs, gradient=False)
    yield Case("ExtractGlimpseV2", [x, size, offsets], expected=REFUSED, gradient=False)


def cases(rng):
    for family in (decoders, audio, warps):
        yield from family(rng)
