"""The pre-norm Transformer, with rotary positions."""

from sonant.model.encoders.branches import FeedForward, SelfAttention
from sonant.model.encoders.stack import Layer, StackSettings


class TransformerSettings(StackSettings):
    kind: str = "transformer"

    def layer(self, number: int) -> Layer:
        return Layer(
            attention=SelfAttention(self.width, self.heads, self.dropout, rotary=True),
            feed_forward=FeedForward(self.width, self.expansion, self.dropout),
        )
