"""The pre-norm Transformer, with rotary positions."""

from sonant.model.encoders.branches import FeedForward
from sonant.model.encoders.stack import Layer, StackSettings


class TransformerSettings(StackSettings):
    """Pre-norm attention with rotary positions, and a feed-forward branch."""

    kind: str = "transformer"

    def layer(self, number: int) -> Layer:
        return Layer(
            attention=self.attention(rotary=True),
            feed_forward=FeedForward(self.width, self.expansion, self.dropout),
        )
