"""The two classes of torchcodec that torchaudio uses, on PyAV or soundfile. They read the same samples.

PyAV is FFmpeg, as torchcodec is. soundfile has other coders, so it serves only where they give the same.
"""

import importlib
import importlib.util
import io
import os
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from gpuguard._core.ladder import CannotApply

from . import CODECS

_LOSSLESS = ("PCM_", "FLOAT", "DOUBLE", "ULAW", "ALAW", "ALAC_")
_WRITTEN_AS = {".wav": ("PCM_16", torch.int16), ".flac": ("PCM_24", torch.int32)}  # FFmpeg's defaults
# torchcodec takes the first of these that the encoder has.
_SAMPLE_FORMATS = ("fltp", "flt", "dblp", "dbl", "s64p", "s64", "s32p", "s32", "s16p", "s16", "u8p", "u8")
_NEEDS_AV = "only PyAV would give the same samples here; install `av`"


def library() -> Any:
    for name in filter(importlib.util.find_spec, CODECS):
        try:
            return importlib.import_module(name)
        except (ImportError, OSError):
            continue
    raise CannotApply("neither PyAV (`av`) nor soundfile is installed, which could stand in for torchcodec")


class AudioDecoder:
    def __init__(self, source: Any) -> None:
        module = library()
        source = source.numpy().tobytes() if isinstance(source, Tensor) else source
        source = io.BytesIO(source) if isinstance(source, bytes) else source
        read = _read_by_av if module.__name__ == "av" else _read_by_soundfile
        self.data, rate = read(module, os.fspath(source) if isinstance(source, os.PathLike) else source)
        self.metadata = SimpleNamespace(sample_rate=rate)

    def get_all_samples(self) -> "AudioDecoder":
        return self


def _read_by_av(av: Any, source: Any) -> tuple[Tensor, int]:
    with av.open(source) as file:
        stream, to_float = file.streams.best("audio"), av.AudioResampler("fltp")
        if stream is None:
            raise ValueError("it has no audio stream")
        frames = [each for frame in (*file.decode(stream), None) for each in to_float.resample(frame)]
        planes = [
            [torch.frombuffer(bytearray(plane), dtype=torch.float32)[: each.samples] for plane in each.planes]
            for each in frames
        ]
        return torch.cat([torch.stack(each) for each in planes], 1), stream.rate


def _read_by_soundfile(soundfile: Any, source: Any) -> tuple[Tensor, int]:
    start = source.tell() if hasattr(source, "tell") else None
    if start is None:
        os.stat(source)  # a missing file is the user's affair
    try:
        with soundfile.SoundFile(source) as file:
            if file.subtype.startswith(_LOSSLESS):
                return torch.from_numpy(file.read(dtype="float32", always_2d=True)).T.contiguous(), file.samplerate
    except soundfile.LibsndfileError as error:
        raise CannotApply(
            f"soundfile cannot read it ({error.error_string}), and PyAV (`av`) is not installed"
        ) from None
    finally:
        if start is not None:
            source.seek(start)
    raise CannotApply(_NEEDS_AV)


class AudioEncoder:
    def __init__(self, samples: Tensor, *, sample_rate: int) -> None:
        if samples.device.type != "cpu":
            raise ValueError(f"the samples must be on the CPU, not on {samples.device}")
        self._samples, self._rate = samples.detach().contiguous(), sample_rate

    def to_file(self, target: Any, *, bit_rate: int | None = None) -> None:
        module, path = library(), os.fspath(target)
        if module.__name__ == "av":
            self._write_by_av(module, path, bit_rate)
        elif form := _WRITTEN_AS.get(Path(path).suffix.lower()):
            limits = torch.iinfo(form[1])
            whole = (self._samples.double() * -limits.min).round().clamp(limits.min, limits.max).to(form[1])
            module.write(path, whole.T.numpy(), self._rate, subtype=form[0])
        else:
            raise CannotApply(_NEEDS_AV)

    def _write_by_av(self, av: Any, path: str, bit_rate: int | None) -> None:
        layout = av.AudioLayout(f"{len(self._samples)}c").name
        frame = av.AudioFrame(format="fltp", layout=layout, samples=self._samples.shape[1], align=1)
        for plane, channel in zip(frame.planes, self._samples, strict=True):
            plane.update(channel.numpy().tobytes())
        frame.sample_rate, frame.pts = self._rate, 0
        with av.open(path, "w") as file:
            stream = file.add_stream(file.default_audio_codec, rate=self._rate, layout=layout)
            offered = [each.name for each in stream.codec_context.codec.audio_formats or ()]
            stream.format = next((name for name in _SAMPLE_FORMATS if name in offered), "fltp")
            stream.bit_rate = bit_rate or 0
            file.mux([*stream.encode(frame), *stream.encode(None)])
