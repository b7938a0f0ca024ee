"""The default encoder: a Conformer cut down to what pays its way on a CPU."""

from pydantic import NonNegativeInt, PositiveInt

from sonant.model.encoders.branches import FeedForward
from sonant.model.encoders.stack import ConvolutionalSettings, Layer


class LeanSettings(ConvolutionalSettings):
    """Each layer is a gated convolution and one narrow feed-forward branch. Only some layers
    attend, and they need no positions, because the convolutions have supplied them."""

    kind: str = "lean"
    expansion: PositiveInt = 2
    attention_every: NonNegativeInt = 2
    """Every this many layers has attention; 0 for none."""

    @property
    def is_causal(self) -> bool:
        return self.ahead == 0 and not self.attention_every

    def layer(self, number: int) -> Layer:
        branches = {"convolution": self.convolution(inner_norm=False)}
        if self.attention_every and number % self.attention_every == 0:
            branches["attention"] = self.attention(rotary=False)
        branches["feed_forward"] = FeedForward(self.width, self.expansion, self.dropout)
        return Layer(**branches)
