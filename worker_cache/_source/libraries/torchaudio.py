"""torchaudio, whose steps are put into an `nn.Sequential`."""

from __future__ import annotations

from typing import Any

from worker_cache._codec.classes import module_name
from worker_cache._reflection import origins
from worker_cache._source.libraries.library import Library

_STEADY = {
    *("Spectrogram", "InverseSpectrogram", "MelScale", "MelSpectrogram", "MFCC", "LFCC", "SpectralCentroid"),
    *("AmplitudeToDB", "ComputeDeltas", "SlidingWindowCmn", "MuLawEncoding", "MuLawDecoding", "Loudness"),
    *("Resample", "Speed", "PitchShift", "TimeStretch", "Fade", "Vol", "Vad", "Preemphasis", "Deemphasis"),
}


class Torchaudio(Library):
    packages = ("torchaudio",)
    pipelines = ()

    def is_step(self, value: object) -> bool:
        return module_name(origins.installed_base(type(value))).startswith("torchaudio.transforms.")

    def draws(self, step: Any) -> bool | None:
        return None if origins.installed_base(type(step)).__name__ in _STEADY else True
