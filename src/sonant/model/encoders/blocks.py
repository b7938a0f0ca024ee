"""The Conformer, the Transformer and the lean encoder are built from these plain PyTorch blocks.

They are feed-forward, convolution and self-attention modules, and rotary position embeddings
(RoPE).

Every module takes frames (N, D) with no padding, and a `Context` that says what they are.
`fused.use_fused_kernels` swaps in faster CPU kernels, which are tested against these modules.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sonant.model.encoders.base import EncoderCache, Packing
from sonant.utils.devices import beside

Context = Packing | EncoderCache
"""The packing of a batch of whole utterances, or the cache of a stream whose next chunk this is."""

_LENGTH_MULTIPLE = 64  # Lengths are rounded up, as oneDNN compiles and keeps a routine for each.
_ROTARY_BASE = 10_000


class ResidualBranch(nn.Module):
    """A pre-norm residual branch: x + scale · dropout(project(silu(mix(expand(norm(x))))))."""

    expand: nn.Linear
    project: nn.Linear
    has_silu = True

    def __init__(self, width: int, dropout: float, scale: float = 1.0) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.scale = scale
        self._keep_prob = 1 - dropout

    def forward(self, x: Tensor, context: Context) -> Tensor:  # (N, D) → (N, D)
        """Add the branch's output to `x`."""
        hidden = self.mix_frames(self.expand(self.norm(x)), context)
        y = self.project(F.silu(hidden) if self.has_silu else hidden)
        if self.is_dropping and isinstance(context, Packing):
            scales = self.dropout_scales(x, context).index_select(0, context.batch_index)
            return x.addcmul(y, scales)
        return x.add(y, alpha=self.scale)

    @property
    def is_dropping(self) -> bool:
        """Whether dropout applies."""
        return self.training and self._keep_prob < 1

    def mix_frames(self, x: Tensor, context: Context) -> Tensor:
        """Combine information across time. By default, each frame is left as it is."""
        return x

    def dropout_scales(self, x: Tensor, packing: Packing) -> Tensor:  # (B, D)
        """Return the factor of the branch's output: `scale`, times a dropout mask in training.

        Each utterance drops whole channels, because on a CPU a mask for every frame would cost more
        than the layer does.
        """
        scales = x.new_empty(len(packing.lengths), x.size(1))
        if self.is_dropping:
            return scales.bernoulli_(self._keep_prob).mul_(self.scale / self._keep_prob)
        return scales.fill_(self.scale)


class FeedForward(ResidualBranch):
    """The position-wise feed-forward module, whose inner width is `expansion * width`."""

    def __init__(self, width: int, expansion: int, dropout: float, scale: float = 1.0) -> None:
        super().__init__(width, dropout, scale)
        self.expand = nn.Linear(width, expansion * width)
        self.project = nn.Linear(expansion * width, width)


class ConvModule(ResidualBranch):
    """The Conformer's convolution module: a GLU, and then a depthwise convolution over time.

    The convolution reads up to `right_context` future frames, but none past the end of a chunk.
    """

    def __init__(
        self, width: int, kernel: int, right_context: int, dropout: float, inner_norm: bool = False
    ) -> None:
        super().__init__(width, dropout)
        self.left_context, self.right_context = kernel - 1 - right_context, right_context
        self.expand = nn.Linear(width, 2 * width)
        bound = kernel**-0.5
        self.kernel = nn.Parameter(torch.empty(kernel, width).uniform_(-bound, bound))
        # The Conformer's batch norm would let padding and batch size change a transcript.
        self.inner_norm = nn.LayerNorm(width) if inner_norm else nn.Identity()
        self.project = nn.Linear(width, width)

    def mix_frames(self, x: Tensor, context: Context) -> Tensor:
        if isinstance(context, Packing):
            return self.inner_norm(self._conv_packed(F.glu(x), context))
        return self.inner_norm(self._conv_chunk(F.glu(x), context))

    def _conv_packed(self, x: Tensor, packing: Packing) -> Tensor:
        if not (packing.chunk and self.right_context):
            return depthwise_conv(x, self.kernel, packing.lengths, self.left_context)
        # The kernel reads back as far as the utterance's start, and ahead to the chunk's end.
        past_kernel, future_kernel = self.kernel.split([self.left_context + 1, self.right_context])
        y = depthwise_conv(x, past_kernel, packing.lengths, self.left_context)
        return y + depthwise_conv(x, future_kernel, packing.chunk_lengths, -1)

    def _conv_chunk(self, x: Tensor, cache: EncoderCache) -> Tensor:
        if self in cache:
            frames = torch.cat([cache[self], x])
        else:
            frames = F.pad(x, (0, 0, self.left_context, 0))
        cache[self] = frames[x.size(0) :]
        windows = F.pad(frames, (0, 0, 0, self.right_context)).unfold(0, len(self.kernel), 1)
        return (windows.mT * self.kernel).sum(dim=1)


class SelfAttention(ResidualBranch):
    """Multi-head self-attention. With chunks, a frame attends to its own chunk and to the
    `left_context` frames before that."""

    has_silu = False

    def __init__(
        self, width: int, heads: int, left_context: int, dropout: float, rotary: bool = False
    ) -> None:
        super().__init__(width, dropout)
        self.heads, self.left_context, self.rotary = heads, left_context, rotary
        self.expand = nn.Linear(width, 3 * width)  # The queries, keys and values.
        self.project = nn.Linear(width, width)

    def mix_frames(self, x: Tensor, context: Context) -> Tensor:
        if isinstance(context, Packing):
            mask = context.attention_mask(self.left_context)
            return context.pack(self._attend(context.unpack(x), 0, mask))
        qkv = torch.cat([context[self], x]) if self in context else x
        context[self] = qkv[-self.left_context :] if self.left_context else qkv[:0]
        return self._attend(qkv[None], qkv.size(0) - x.size(0))[0]

    def _attend(self, qkv: Tensor, start: int, mask: Tensor | None = None) -> Tensor:
        """Attend from the frames from `start` on to all frames: (B, T, 3D) → (B, T − start, D)."""
        parts = qkv.unflatten(2, (3, self.heads, -1)).unbind(2)
        query, key, value = (part.transpose(1, 2) for part in parts)  # (B, H, T, D / H)
        query = query[:, :, start:] if start else query
        if self.rotary:
            query, key = apply_rotary(query, start), apply_rotary(key)
        return F.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2).flatten(2)


class MeanNorm(nn.Module):
    """Subtracts a learned share of each channel's mean over the utterance.

    That mean describes the speaker and the recording more than what was said, so this does for a
    hidden layer what cepstral mean normalisation does for the features.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.full([width], 0.5))

    def forward(self, x: Tensor, packing: Packing) -> Tensor:  # (N, D) → (N, D)
        """Normalise each utterance of a packed batch."""
        sums = packing.unpack(x).sum(dim=1, dtype=self.gain.dtype)
        shifts = self.gain * sums / beside(packing.lengths, sums)[:, None]
        return x - shifts.to(x.dtype).index_select(0, packing.batch_index)


class EncoderBlock(nn.Module):
    """One layer of an encoder: any `mean_norm`, the residual branches in order, and any `norm`."""

    def __init__(self, norm: nn.Module | None = None, **branches: ResidualBranch) -> None:
        super().__init__()
        self.mean_norm: MeanNorm | None = None
        for name, branch in branches.items():
            self.add_module(name, branch)
        self.branches = list(branches.values())
        self.norm = norm or nn.Identity()

    def forward(self, x: Tensor, context: Context) -> Tensor:  # (N, D) → (N, D)
        """Run the layer on a packed batch, or on a stream's next chunk."""
        if self.mean_norm:
            assert isinstance(context, Packing), "a stream has no mean"
            x = self.mean_norm(x, context)
        for branch in self.branches:
            x = branch(x, context)
        return self.norm(x)


@dataclass(eq=False)
class BlockStack:
    """Runs an encoder's layers in turn. The encoder owns them, so this is not a module itself."""

    blocks: list[EncoderBlock]

    def __call__(self, x: Tensor, context: Context) -> list[Tensor]:
        """Return the output of every layer."""
        outputs = []
        for block in self.blocks:
            x = block(x, context)
            outputs.append(x)
        return outputs


def depthwise_conv(
    x: Tensor,  # (N, D): the utterances end to end, with no padding
    kernel: Tensor,  # (K, D)
    lengths: Tensor,  # (B,)
    left_context: int,
) -> Tensor:  # (N, D)
    """Convolve each channel over time, reading zeros past either end of an utterance.

    The kernel's first position is `left_context` frames before the output frame.
    """
    # Make one long row, with enough zeros between the utterances to keep them apart.
    num_frames, width = x.shape
    gap = max(left_context, len(kernel) - 1 - left_context)
    gaps = (gap * torch.arange(len(lengths))).repeat_interleave(lengths)
    positions = beside(torch.arange(num_frames) + gaps, x)  # (N,)
    length = num_frames + gap * len(lengths)
    if not torch.jit.is_tracing():
        length += -length % _LENGTH_MULTIPLE
    row = x.new_zeros(length, width).index_copy(0, positions, x)
    # View it as an image in channels-last order, which needs no copy and has the fast routine.
    image = row[None, None].permute(0, 3, 1, 2)  # (1, D, 1, length)
    weight = kernel.T[:, None, None]  # (D, 1, 1, K)
    if image.is_cuda:
        # There, that order selects cuDNN, which takes 0.1 s to plan each layer for a new length.
        image, weight = image.contiguous(), weight.contiguous()
    if image.is_cpu and torch.is_autocast_enabled("cpu"):
        # For some shapes, oneDNN's routine for bfloat16 never returns.
        with torch.autocast("cpu", enabled=False):
            y = F.conv2d(image.float(), weight.float(), padding=(0, gap), groups=width).to(x.dtype)
    else:
        y = F.conv2d(image, weight, padding=(0, gap), groups=width)
    return y[0, :, 0].T.index_select(0, positions + (gap - left_context))


def validate_heads(width: int, heads: int) -> None:
    """Raise `ValueError` unless each attention head gets an even width, as RoPE needs."""
    if width % (2 * heads):
        raise ValueError(
            f"a width of {width} cannot be shared by {heads} attention heads. "
            f"Make it a multiple of {2 * heads}."
        )


def apply_rotary(x: Tensor, start: int = 0) -> Tensor:  # (..., T, D), D even
    """Apply rotary position embeddings (Su et al., 2021) to frames numbered from `start`.

    The product of a query and a key then depends on their distance, and not on their positions.
    """
    positions = torch.arange(start, start + x.size(-2), device=x.device)
    # In half precision, the angles of late frames would be off by whole radians.
    angles = rotary_angles(positions, x.size(-1), torch.promote_types(x.dtype, torch.float32))
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    left, right = x.chunk(2, dim=-1)
    return torch.cat([left * cos - right * sin, left * sin + right * cos], dim=-1)


def rotary_angles(positions: Tensor, head_dim: int, dtype: torch.dtype) -> Tensor:
    """Return the angle by which each pair of channels turns at each position: (T, head_dim / 2)."""
    half = head_dim // 2
    exponents = torch.arange(half, device=positions.device, dtype=dtype) / half
    return positions[:, None] * _ROTARY_BASE**-exponents
