"""The Conformer (Gulati et al., 2020), with rotary positions."""

from torch import nn

from sonant.model.encoders.branches import FeedForward
from sonant.model.encoders.stack import ConvolutionalSettings, Layer


class ConformerSettings(ConvolutionalSettings):
    """Conformer blocks, with rotary positions and layer norm."""

    kind: str = "conformer"

    def layer(self, number: int) -> Layer:
        return Layer(
            feed_forward_in=FeedForward(self.width, self.expansion, self.dropout, scale=0.5),
            attention=self.attention(rotary=True),
            convolution=self.convolution(inner_norm=True),
            feed_forward_out=FeedForward(self.width, self.expansion, self.dropout, scale=0.5),
            norm=nn.LayerNorm(self.width) if number < self.layers else None,  # The stack has one.
        )
