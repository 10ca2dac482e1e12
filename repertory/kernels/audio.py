"""WAV files, spectrograms and mel-frequency cepstral coefficients."""

from __future__ import annotations

import io
import math
import wave
from typing import Any

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.op import Op, register
from repertory.graph.tensors import FLOAT32, STRING, Array, ArrayNamespace
from repertory.kernels.layout import read_scalar
from repertory.kernels.shape_patterns import match_shapes

_FULL_SCALE = 32768
_LEAST_ENERGY = 1e-12


class _Audio(Op):
    portable = False


@register("DecodeWav", "contents: string -> audio: float, sample_rate: int32")
class DecodeWav(_Audio):
    """Missing samples are zeros, and missing channels repeat the last one."""

    desired_channels: int = -1
    desired_samples: int = -1
    data_dependent = True
    differentiable = False

    def infer(self, contents: Any) -> Any:
        sizes = (self.desired_samples, self.desired_channels)
        return [tuple([None if size < 0 else size for size in sizes]), ()]

    def kernel(self, xp: ArrayNamespace, contents: Array) -> list[Array]:
        try:
            with wave.open(io.BytesIO(read_scalar(contents, "contents"))) as file:
                channels, width, rate, count = file.getparams()[:4]
                data = file.readframes(count)
        except (wave.Error, EOFError, RuntimeError) as error:
            raise InvalidArgumentError(f"These bytes are not a PCM WAV file: {error!r}") from None
        if width != 2:
            raise InvalidArgumentError(f"Only 16-bit WAV files can be read, not {8 * width}-bit")
        if len(data) != 2 * channels * count:
            raise InvalidArgumentError(f"The WAV file ends before its {count} samples do")
        stored = np.frombuffer(data, np.int16).reshape(count, channels)
        if self.desired_channels >= 0:
            stored = stored[:, np.minimum(np.arange(self.desired_channels), channels - 1)]
        length = count if self.desired_samples < 0 else self.desired_samples
        audio = np.zeros((length, stored.shape[1]), FLOAT32)
        audio[:count] = stored[:length] * np.float32(1 / _FULL_SCALE)
        return [audio, np.array(rate).astype(np.int32)]


@register("EncodeWav", "audio: float, sample_rate: int32 -> contents: string")
class EncodeWav(_Audio):
    differentiable = False

    def infer(self, audio: Any, rate: Any) -> tuple[()]:
        match_shapes("EncodeWav", "nc,", audio, rate)
        return ()

    def kernel(self, xp: ArrayNamespace, audio: Array, rate: Array) -> Array:
        self.infer(audio, rate)
        if rate < 1 or not 0 < audio.shape[1] < 2**15:
            raise InvalidArgumentError("A WAV file needs a positive sample rate, and a channel")
        scaled = audio.astype(np.float64) * _FULL_SCALE
        levels = np.trunc(scaled + np.copysign(0.5, scaled)).clip(-_FULL_SCALE, _FULL_SCALE - 1)
        buffer = io.BytesIO()
        with wave.open(buffer, "wb") as file:
            file.setparams((audio.shape[1], 2, int(rate), len(audio), "NONE", ""))
            file.writeframes(levels.astype(np.int16).tobytes())
        return np.array(buffer.getvalue(), STRING)


@register("AudioSpectrogram", "input: float -> spectrogram: float")
class Spectrogram(_Audio):
    """From [samples, channels] to [channels, frames, frequencies], with a Hann window."""

    window_size: int
    stride: int
    magnitude_squared: bool = False
    fresh = True

    def infer(self, x: Any) -> tuple[int, int, int]:
        sizes = match_shapes("AudioSpectrogram", "nc", x)
        if self.window_size < 2 or self.stride < 1:
            raise InvalidArgumentError("window_size must be at least 2, and stride at least 1")
        frames = max((sizes["n"] - self.window_size) // self.stride + 1, 0)
        return sizes["c"], frames, 2 ** (self.window_size - 1).bit_length() // 2 + 1

    def kernel(self, xp: ArrayNamespace, x: Array) -> Array:
        if 0 in (shape := self.infer(x)):
            return np.zeros(shape, FLOAT32)
        frames = np.lib.stride_tricks.sliding_window_view(x.T, self.window_size, axis=1)
        tapered = frames[:, :: self.stride] * np.hanning(self.window_size + 1)[:-1]
        magnitudes = np.abs(np.fft.rfft(tapered, 2 * (shape[2] - 1)))
        return (magnitudes * magnitudes if self.magnitude_squared else magnitudes).astype(FLOAT32)


def _mels(hertz: Any) -> Array:
    return 1127 * np.log1p(hertz / 700)


@register("Mfcc", "spectrogram: float, sample_rate: int32 -> output: float")
class Mfcc(_Audio):
    """The input holds squared magnitudes."""

    upper_frequency_limit: float = 4000.0
    lower_frequency_limit: float = 20.0
    filterbank_channel_count: int = 40
    dct_coefficient_count: int = 13
    fresh = True

    def infer(self, x: Any, rate: Any) -> Any:
        match_shapes("Mfcc", "cnf,", x, rate)
        if not (
            x.shape[2] >= 2
            and 0 <= self.lower_frequency_limit < self.upper_frequency_limit
            and 0 < self.dct_coefficient_count <= self.filterbank_channel_count
        ):
            raise InvalidArgumentError(
                "Mfcc needs two frequencies, limits that ascend, and a filter for each coefficient"
            )
        return (*x.shape[:2], self.dct_coefficient_count)

    def _filters(self, count: int, rate: int) -> Array:
        """[frequencies, filters]: triangles, evenly spaced in mels, that each overlap by half."""
        low, high = self.lower_frequency_limit, self.upper_frequency_limit
        spacing, bins = rate / 2 / (count - 1), np.arange(count)
        if rate < 1 or int(high / spacing) >= count:
            raise InvalidArgumentError(f"A sample rate of {rate} does not reach {high} Hz")
        place = (_mels(bins * spacing) - _mels(low)) / (_mels(high) - _mels(low))
        peaks = np.arange(1, self.filterbank_channel_count + 1)
        weights = np.maximum(1 - np.abs(place[:, None] * (len(peaks) + 1) - peaks), 0)
        return weights * (bins >= int(1.5 + low / spacing))[:, None]

    def kernel(self, xp: ArrayNamespace, x: Array, rate: Array) -> Array:
        self.infer(x, rate)
        energies = np.sqrt(x, dtype=np.float64) @ self._filters(x.shape[2], int(rate))
        count = self.filterbank_channel_count
        phases = np.outer(np.arange(count) + 0.5, np.arange(self.dct_coefficient_count))
        cosines = np.cos(phases * math.pi / count) * math.sqrt(2 / count)
        return (np.log(np.maximum(energies, _LEAST_ENERGY)) @ cosines).astype(FLOAT32)
