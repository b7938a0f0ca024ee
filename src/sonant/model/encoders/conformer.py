"""The Conformer (Gulati et al., 2020), with rotary positions."""

from torch import nn

from sonant.model.encoders.branches import FeedForward, GatedConvolution, SelfAttention
from sonant.model.encoders.stack import ConvolutionalSettings, Layer


class ConformerSettings(ConvolutionalSettings):
    kind: str = "conformer"

    def layer(self, number: int) -> Layer:
        return Layer(
            feed_forward_in=FeedForward(self.width, self.expansion, self.dropout, scale=0.5),
            attention=SelfAttention(self.width, self.heads, self.dropout, rotary=True),
            convolution=GatedConvolution(self.width, self.kernel, self.dropout, inner_norm=True),
            feed_forward_out=FeedForward(self.width, self.expansion, self.dropout, scale=0.5),
            norm=nn.LayerNorm(self.width) if number < self.layers else None,  # The stack has one.
        )
