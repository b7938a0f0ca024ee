"""Input shifting: more frames from a strided encoder, by running it on advanced copies."""

import torch
from torch.nn import functional as F

from sonant.model.encoders.base import Encoder
from sonant.model.taps import Frames, Tap


def shifted_taps(encoder: Encoder, shifts: int) -> list[Tap]:
    """Only the layers at the encoder's full stride gain frames."""
    full = encoder.layer_taps[-1].stride
    finer = {full: full // shifts}
    return [
        Tap(one.width, finer.get(one.stride, one.stride), one.is_scores)
        for one in encoder.layer_taps
    ]


def run_shifted(encoder: Encoder, inputs: Frames, shifts: int) -> list[Frames]:
    """Frame `t · shifts + k` is frame t of the copy that starts k steps in."""
    if shifts == 1:
        return encoder(inputs)
    full, (batch, length, _) = encoder.layer_taps[-1].stride, inputs.values.shape
    step = full // shifts
    values = F.pad(inputs.zeroed(), (0, 0, 0, full))
    copies = torch.cat([values[:, start : start + length] for start in range(0, full, step)])
    lengths = torch.cat([(inputs.lengths - start).clamp(min=1) for start in range(0, full, step)])
    outputs = []
    for tap, frames in zip(encoder.layer_taps, encoder(Frames(copies, lengths)), strict=True):
        if tap.stride == full:
            woven = torch.stack(frames.values.split(batch), dim=2).flatten(1, 2)
            outputs.append(Frames(woven[:, : -(-length // step)], -(-inputs.lengths // step)))
        else:
            outputs.append(Frames(frames.values[:batch], frames.lengths[:batch]))
    return outputs
