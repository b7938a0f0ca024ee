"""The encoders. Importing this package registers every built-in kind."""

from sonant.model.encoders import base, conformer, pretrained, rnn, w2v_bert

__all__ = ["base", "conformer", "pretrained", "rnn", "w2v_bert"]

base.EncoderSettings.kinds.add_lazy("sonant.compat.wav2letter.arch", "arch", "gated", "tds")
