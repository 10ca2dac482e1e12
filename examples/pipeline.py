"""A trio pipeline: signals come in, one device finds their spectra, and another their pitch.

Each stage waits when the next is behind, and a cancel or an error anywhere stops them all.
"""

import numpy as np
import trio

import repertory as rp

RATE = 8000  # Samples a second.
PITCHES = (220, 440, 660, 880, 1100)


@rp.function
def spectrum(signal):
    return np.abs(np.fft.rfft(signal * np.hanning(len(signal))))


@rp.function
def pitch(magnitudes):
    return np.argmax(magnitudes) * RATE / (2 * (len(magnitudes) - 1))


async def record(signals):
    """Stands in for a microphone or a socket."""
    noise, time = np.random.default_rng(0), np.arange(RATE) / RATE
    async with signals:
        for hertz in PITCHES:
            await signals.send(np.sin(2 * np.pi * hertz * time) + noise.normal(size=RATE))


async def main():
    async with rp.open_runtime(cpus=2) as runtime, trio.open_nursery() as nursery:
        send, signals = trio.open_memory_channel(2)
        nursery.start_soon(record, send)
        with trio.fail_after(60):
            async with (
                runtime.prefetch(spectrum, signals, target="/cpu:0") as spectra,
                runtime.prefetch(pitch, spectra, target="/cpu:1") as pitches,
            ):
                async for hertz in pitches:
                    print(f"{hertz:.0f} Hz")


if __name__ == "__main__":
    trio.run(main)
