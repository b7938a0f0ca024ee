"""A loss that stands in for replay, when the old data is gone."""

import torch
from torch.nn import functional as F

from sonant.corpus.batching import Batch
from sonant.model.heads.base import Loss
from sonant.model.model import Model
from sonant.model.taps import Frames, Taps
from sonant.training.objectives import Objective


class Anchor(Objective):
    """Holds the encoder to what it gave before. It is held on the batch played backwards, which
    has the sounds of speech, but not those that are to change."""

    model_config = Objective.model_config | {"arbitrary_types_allowed": True}
    before: Model

    def loss(self, model: Model, taps: Taps, batch: Batch) -> Loss:
        places = (batch.lengths[:, None] - 1 - torch.arange(batch.inputs.size(1))).clamp(min=0)
        inputs, stored = batch.inputs.take_along_dim(places[..., None], 1), batch.examples[0].stored
        now, tap = model(inputs, batch.lengths, stored=stored), model.text_head().tap
        with torch.no_grad():
            then = self.before(inputs, batch.lengths, stored=stored)[tap]
        apart = 1 - F.cosine_similarity(now[tap].values, then.values, dim=2)[..., None]
        return Loss(Frames(apart, then.lengths).zeroed().sum(dim=(1, 2)), int(then.lengths.sum()))
