"""The frontends, which turn audio into frames. Importing this package registers every kind."""

from sonant.model.frontends import base, non_audio, spectral, w2v_bert, waveform

__all__ = ["base", "non_audio", "spectral", "w2v_bert", "waveform"]

base.FrontendSettings.kinds.add_lazy("sonant.compat.wav2letter.arch", "arch")
