"""These layers of wav2letter's architecture files work on 4-D tensors.

They are convolutions, pooling, linear layers, norms, SpecAugment, TDS blocks and residual blocks.

The files count axes in column-major order, as ArrayFire does, so their axis 0 is PyTorch's last
dimension. Here "axis" is always the file's, and "dim" PyTorch's. `ArchTensor` follows the axes of
time and batch through every change of shape, so that padding never affects a result.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sonant.model.taps import Frames
from sonant.utils.devices import beside

SAME = -1
"""In place of an amount of padding: as much as gives ⌈T / stride⌉ frames."""

_EPSILON = 1e-5  # Added to the variance in the norms.
_BATCH_NORM_MOMENTUM = 0.1
# These stand for the sizes of time and batch. They are primes, so no product of sizes equals one.
_TIME_MARKER, _BATCH_MARKER = 1_000_003, 1_000_033


@dataclass(frozen=True)
class ArchTensor:
    """A padded 4-D batch, with its lengths and the axes that hold time and the batch."""

    values: Tensor
    lengths: Tensor  # (B,)
    time_axis: int = 0
    batch_axis: int = 3

    @property
    def sizes(self) -> list[int]:
        """The size of each axis, in the file's order."""
        return list(self.values.shape[::-1])

    def with_values(self, values: Tensor) -> "ArchTensor":
        """Return a copy that holds these values."""
        return replace(self, values=values)

    def is_real(self) -> Tensor:
        """Return a mask that is False on padding, and broadcasts against the values."""
        time_shape, batch_shape = [1] * 4, [1] * 4
        time_shape[3 - self.time_axis] = batch_shape[3 - self.batch_axis] = -1
        frames = torch.arange(self.sizes[self.time_axis], device=self.values.device)
        return frames.view(time_shape) < beside(self.lengths, frames).view(batch_shape)

    def fill_padding(self, value: float = 0.0) -> Tensor:
        """Return the values, with `value` on the padding."""
        return self.values.where(self.is_real(), value)

    def require_feature_axes(self, *axes: int) -> None:
        """Raise `ValueError` if any of these axes holds time or the batch."""
        if self.batch_axis in axes or self.time_axis in axes:
            raise ValueError("it acts on an axis that holds time or the batch. Put an RO before it")

    def permute(self, order: Sequence[int]) -> "ArchTensor":
        """Reorder the axes, as an `RO` line does."""
        values = self.values.permute([3 - axis for axis in reversed(order)])
        time_axis, batch_axis = order.index(self.time_axis), order.index(self.batch_axis)
        return ArchTensor(values, self.lengths, time_axis, batch_axis)

    def view(self, sizes: Sequence[int]) -> "ArchTensor":
        """Reshape, as a `V` line does: a size of -1 is inferred, and 0 keeps the axis's size."""
        time, batch = self.sizes[self.time_axis], self.sizes[self.batch_axis]
        marked = {_TIME_MARKER: time, _BATCH_MARKER: batch}
        old = list(map(int, self.sizes))  # In a trace, they are tensors.
        old[self.time_axis], old[self.batch_axis] = _TIME_MARKER, _BATCH_MARKER
        new = [size or old_size for size, old_size in zip(sizes, old, strict=True)]
        new = [math.prod(old) // -math.prod(new) if size < 0 else size for size in new]

        def stride(shape: list[int], marker: int) -> int | None:
            return math.prod(shape[: shape.index(marker)]) if marker in shape else None

        is_kept = all(stride(new, marker) == stride(old, marker) for marker in marked)
        if math.prod(new) != math.prod(old) or not is_kept:
            raise ValueError("it does not fit, or mixes time or the batch with another axis")
        values = self.values.reshape([marked.get(size, size) for size in reversed(new)])
        return ArchTensor(values, self.lengths, new.index(_TIME_MARKER), new.index(_BATCH_MARKER))

    def to_frames(self) -> Frames:
        """Return (B, T, D) frames, in which the other two axes are flattened into D."""
        values = self.values.movedim((3 - self.batch_axis, 3 - self.time_axis), (0, 1))
        return Frames(values.flatten(2), self.lengths)

    def map_frames(self, layer: Callable[[Frames], Tensor]) -> "ArchTensor":
        """Apply a function of (B, T, D) frames, whose features must all be on axis 0."""
        self.require_feature_axes(0)
        frames = self.to_frames()
        if frames.values.size(2) != self.sizes[0]:
            raise ValueError("it needs all its features on axis 0. Put a V or RO before it")
        y = layer(replace(frames, values=frames.masked_values()))[:, :, None]
        return self.with_values(y.movedim((0, 1), (3 - self.batch_axis, 3 - self.time_axis)))


class ArchLayer(nn.Module):
    """A layer of an architecture file. It turns T frames into ⌈(T - shrink) / stride⌉."""

    stride = 1
    shrink = 0

    def forward(self, x: ArchTensor) -> ArchTensor:
        """Apply the layer. A `ValueError` says how the input fails to fit the file's line."""
        raise NotImplementedError


class ArchLambda(ArchLayer):
    """`V` and `RO`: applies a function that changes the axes."""

    def __init__(self, function: Callable[[ArchTensor], ArchTensor]) -> None:
        super().__init__()
        self._function = function

    def forward(self, x: ArchTensor) -> ArchTensor:
        return self._function(x)


class ArchActivation(ArchLayer):
    """Applies a function to each value, or to the values along one feature axis, as GLU does."""

    def __init__(self, function: Callable[..., Tensor], axis: int | None = None) -> None:
        super().__init__()
        self.function, self._axis = function, axis

    def forward(self, x: ArchTensor) -> ArchTensor:
        if self._axis is None:
            return x.with_values(self.function(x.values))
        x.require_feature_axes(self._axis)
        return x.with_values(self.function(x.values, 3 - self._axis))


class ArchParamActivation(ArchLayer):
    """`PR` and `AD`: applies a function of each value and of a parameter that lies along axis 0."""

    def __init__(self, function: Callable[[Tensor, Tensor], Tensor], size: int, init: float):
        super().__init__()
        self._function, self.value = function, nn.Parameter(torch.full((size,), init))

    def forward(self, x: ArchTensor) -> ArchTensor:
        return x.with_values(self._function(x.values, self.value))


class ArchPad(ArchLayer):
    """`PD`: pads each axis, before and after, with a constant."""

    def __init__(self, value: float, *widths: int) -> None:
        super().__init__()
        self._value, self._padding = value, [*widths, *[0] * (8 - len(widths))]
        self.shrink = -sum(widths[:2])

    def forward(self, x: ArchTensor) -> ArchTensor:
        added = [sum(self._padding[2 * axis :][:2]) for axis in range(4)]
        if added[x.batch_axis] or added[x.time_axis] != -self.shrink:
            raise ValueError("it can pad time only on axis 0, and never the batch")
        values = F.pad(x.fill_padding(self._value), self._padding, value=self._value)
        return replace(x, values=values, lengths=x.lengths - self.shrink)


class ArchWeightLayer(ArchLayer):
    """A layer with a weight, an optional bias and optional weight norm. The weight is stored as a
    matrix with a row for each output, so that Muon can update it."""

    def __init__(self, shape: Sequence[int], has_bias: bool) -> None:
        super().__init__()
        self._shape, bound = tuple(shape), math.sqrt(3 / math.prod(shape[1:]))
        self.weight = nn.Parameter(torch.empty(shape).uniform_(-bound, bound).flatten(1))
        self.bias = nn.Parameter(torch.zeros(shape[0])) if has_bias else None
        self.gain: nn.Parameter | None = None

    def add_weight_norm(self, axis: int) -> None:
        """`WN`: learn the norm of each slice along `axis` separately from its direction."""
        if axis >= len(self._shape):
            raise ValueError(f"this layer's weight has no axis {axis}")
        kept_dim = axis if len(self._shape) == 2 else 3 - axis
        self._norm_dims = [dim for dim in range(len(self._shape)) if dim != kept_dim]
        self.gain = nn.Parameter(self._norms().detach())

    def _norms(self) -> Tensor:
        return torch.linalg.vector_norm(self.weight.view(self._shape), 2, self._norm_dims, True)

    def effective_weight(self) -> Tensor:
        """Return the weight in its full shape, after any weight norm."""
        weight = self.weight.view(self._shape)
        return weight if self.gain is None else weight * (self.gain / self._norms())


class ArchLinear(ArchWeightLayer):
    """`L`: a linear layer over axis 0."""

    def __init__(self, inputs: int, outputs: int, has_bias: bool = True) -> None:
        super().__init__((outputs, inputs), has_bias)

    def forward(self, x: ArchTensor) -> ArchTensor:
        x.require_feature_axes(0)
        if x.sizes[0] != self._shape[1]:
            raise ValueError(f"it takes {self._shape[1]} features on axis 0")
        return x.with_values(F.linear(x.values, self.effective_weight(), self.bias))


class ConvWindow:
    """The sliding window of a convolution or of pooling. Each pair is for time and then height.
    `future` is the share of the padding in time that goes at the end."""

    def __init__(
        self,
        kernel: tuple[int, int],
        stride: tuple[int, int] = (1, 1),
        pad: tuple[int, int] = (0, 0),
        dilation: tuple[int, int] = (1, 1),
        future: float = 0.5,
    ) -> None:
        self.kernel, self.stride, self.dilation = kernel[::-1], stride[::-1], dilation[::-1]
        extents = [(size - 1) * gap for size, gap in zip(kernel, dilation, strict=True)]
        # The total padding on each of the two axes.
        time, height = (n if p == SAME else 2 * p for n, p in zip(extents, pad, strict=True))
        after = math.ceil(time * future)
        self._padding = time - after, after, height // 2, height - height // 2
        self.shrink = extents[0] - time

    def slide(self, x: ArchTensor, fill: float, function: Callable[[Tensor], Tensor]) -> ArchTensor:
        """Pad the input with `fill`, apply `function`, and work out the new lengths."""
        if (x.time_axis, x.batch_axis) != (0, 3):
            raise ValueError(
                "it needs the axes (time, height, channels, batch). Put an RO before it"
            )
        values = function(F.pad(x.fill_padding(fill), self._padding, value=fill))
        return ArchTensor(values, -((self.shrink - x.lengths) // self.stride[1]))


class ArchConv(ArchWeightLayer):
    """`C`, `C1`, `C2` and `AC`: a convolution over time and height, with the channels on axis 2."""

    def __init__(
        self, inputs: int, outputs: int, window: ConvWindow, has_bias: bool = True, groups: int = 1
    ) -> None:
        if inputs % groups or outputs % groups:
            raise ValueError(f"its channels do not divide into {groups} groups")
        super().__init__((outputs, inputs // groups, *window.kernel), has_bias)
        self._inputs, self._window, self._groups = inputs, window, groups
        self.stride, self.shrink = window.stride[1], window.shrink

    def forward(self, x: ArchTensor) -> ArchTensor:
        stride, dilation = self._window.stride, self._window.dilation

        def convolve(values: Tensor) -> Tensor:
            if values.size(1) != self._inputs:
                raise ValueError(f"it takes {self._inputs} channels on axis 2")
            weight = self.effective_weight()
            return F.conv2d(values, weight, self.bias, stride, 0, dilation, self._groups)

        return self._window.slide(x, 0.0, convolve)


class ArchPool(ArchLayer):
    """`M` and `A`: max or average pooling over time and height."""

    def __init__(self, is_max: bool, window: ConvWindow) -> None:
        super().__init__()
        self._is_max, self._window = is_max, window
        self.stride, self.shrink = window.stride[1], window.shrink

    def forward(self, x: ArchTensor) -> ArchTensor:
        window = self._window
        pool, fill = (F.max_pool2d, -1e4) if self._is_max else (F.avg_pool2d, 0.0)
        return window.slide(x, fill, lambda values: pool(values, window.kernel, window.stride))


def _masked_moments(x: ArchTensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return the mean and variance over `axes`, leaving out the padding."""
    dims = [3 - axis for axis in axes]
    count = x.is_real().expand_as(x.values).sum(dims, keepdim=True).clamp(min=1)
    mean = x.fill_padding().sum(dims, keepdim=True) / count
    squares = x.with_values(x.values - mean).fill_padding().square()
    return mean, squares.sum(dims, keepdim=True) / count


class ArchLayerNorm(ArchLayer):
    """`LN`: layer norm over the given axes. As in flashlight, the gain and the bias are scalars."""

    def __init__(self, *axes: int) -> None:
        super().__init__()
        self._axes = axes
        self.gain, self.bias = nn.Parameter(torch.ones(1)), nn.Parameter(torch.zeros(1))

    def forward(self, x: ArchTensor) -> ArchTensor:
        axes = [axis for axis in self._axes if axis != x.batch_axis]
        if not axes:
            raise ValueError("it would normalise over the batch alone. Write LN 0 1 2")
        mean, variance = _masked_moments(x, axes)
        scale = self.gain * (variance + _EPSILON).rsqrt()
        return x.with_values((x.values - mean) * scale + self.bias)


class ArchBatchNorm(ArchLayer):
    """`BN`: batch norm, with statistics for each of the `size` features on the given axes."""

    def __init__(self, size: int, *axes: int) -> None:
        super().__init__()
        self._axes = axes
        self.gain, self.bias = nn.Parameter(torch.ones(size)), nn.Parameter(torch.zeros(size))
        self.running = nn.Buffer(torch.stack([torch.zeros(size), torch.ones(size)]))

    def forward(self, x: ArchTensor) -> ArchTensor:
        x.require_feature_axes(*self._axes)
        shape = [size if axis in self._axes else 1 for axis, size in enumerate(x.sizes)][::-1]
        mean, variance = self.running.view(2, *shape)
        if self.training:
            other_axes = [axis for axis in range(4) if axis not in self._axes]
            mean, variance = _masked_moments(x, other_axes)
            stats = torch.stack([mean, variance]).detach().flatten(1)
            updated = self.running.lerp(stats, _BATCH_NORM_MOMENTUM)
            self.running.copy_(updated.where(stats.isfinite(), self.running))
        scale = self.gain.view(shape) * (variance + _EPSILON).rsqrt()
        return x.with_values((x.values - mean) * scale + self.bias.view(shape))


class ArchSpecAugment(ArchLayer):
    """`SAUG`: SpecAugment's frequency and time masks, on the axes (time, frequency).

    A time mask covers at most `max_frames`, and at most `max_ratio` of its utterance.
    """

    def __init__(
        self, max_bins: int, freq_masks: int, max_frames: int, max_ratio: float, time_masks: int
    ) -> None:
        super().__init__()
        self._max_bins, self._freq_masks = max_bins, freq_masks
        self._max_frames, self._max_ratio, self._time_masks = max_frames, max_ratio, time_masks

    def forward(self, x: ArchTensor) -> ArchTensor:
        if (x.time_axis, x.batch_axis) != (0, 3):
            raise ValueError("it needs the axes (time, frequency, channels, batch)")
        if not self.training:
            return x
        bins = torch.full_like(x.lengths, x.sizes[1])
        max_frames = (self._max_ratio * x.lengths).clamp(max=self._max_frames)
        times = _sample_masks(x.lengths, max_frames, self._time_masks, x.sizes[0])
        bands = _sample_masks(bins, bins.clamp(max=self._max_bins), self._freq_masks, x.sizes[1])
        mask = beside(times, x.values)[:, None, None] | beside(bands, x.values)[:, None, :, None]
        return x.with_values(x.values.masked_fill(mask, 0))


def _sample_masks(lengths: Tensor, max_widths: Tensor, count: int, size: int) -> Tensor:
    """Return a mask (B, size) that is True in `count` random spans within each row's length."""
    draws = torch.rand(2, count, len(lengths))
    widths = (draws[0] * max_widths).floor()
    starts = (draws[1] * (lengths - widths + 1)).floor()[..., None]
    positions = torch.arange(size)
    return ((positions >= starts) & (positions < starts + widths[..., None])).any(dim=0)


class TdsBlock(ArchLayer):
    """`TDS`: a time-depth separable block (Hannun et al., 2019), which is a convolution over time,
    and then two linear layers over all the features."""

    def __init__(
        self,
        channels: int,
        kernel: int,
        height: int,
        dropout: float = 0.0,
        inner: int = 0,
        right_padding: int = SAME,
        norm_has_time: bool = True,
    ) -> None:
        super().__init__()
        if right_padding >= kernel:
            raise ValueError("its right padding must be less than its kernel")
        future = 0.5 if right_padding == SAME else (right_padding - 0.5) / max(kernel - 1, 1)
        window = ConvWindow((kernel, 1), pad=(SAME, 0), future=future)
        self.convolution = ArchConv(channels, channels, window)
        self.dropout = nn.Dropout(dropout)
        width = channels * height
        self.expand = nn.Linear(width, inner or width)
        self.project = nn.Linear(inner or width, width)
        axes = (0, 1, 2) if norm_has_time else (1, 2)
        self.first_norm, self.second_norm = ArchLayerNorm(*axes), ArchLayerNorm(*axes)

    def forward(self, x: ArchTensor) -> ArchTensor:
        y = self.dropout(self.convolution(x).values.relu())
        x = self.first_norm(x.with_values(x.values + y))
        inner = self.dropout(self.expand(x.values.flatten(1, 2).mT).relu())  # (B, T, inner)
        y = self.dropout(self.project(inner)).mT.reshape(x.values.shape)
        return self.second_norm(x.with_values(x.values + y))


class ArchSequential(ArchLayer):
    """Applies its layers in turn."""

    def __init__(self, layers: Sequence[ArchLayer]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.stride, self.shrink = stride_and_shrink(layers)

    def forward(self, x: ArchTensor) -> ArchTensor:
        for layer in self.layers:
            x = layer(x)
        return x


class Skip(NamedTuple):
    """`SKIP` and `SKIPL`: a skip connection within a `RES` block, whose layers count from 1."""

    start: int
    """The layer whose output it takes, where 0 is the block's input."""
    end: int
    """The layer whose input it adds to, where one past the last is the block's output."""
    scale: float
    """It multiplies the sum."""
    projection: ArchSequential


class ArchResidual(ArchSequential):
    """`RES`: layers in turn, with skip connections among them."""

    def __init__(self, layers: Sequence[ArchLayer], skips: Sequence[Skip]) -> None:
        super().__init__(layers)
        last = len(layers) + 1
        if not all(0 <= skip.start < skip.end - 1 < last for skip in skips):
            raise ValueError(f"a skip must go forward over a layer, from 0 to {last} at most")
        self._skips = skips
        self.projections = nn.ModuleList(skip.projection for skip in skips)

    def forward(self, x: ArchTensor) -> ArchTensor:
        outputs = [x]
        for number, layer in enumerate([*self.layers, nn.Identity()], start=1):
            values, scale = outputs[-1].values, 1.0
            for skip in (skip for skip in self._skips if skip.end == number):
                added = skip.projection(outputs[skip.start]).values
                if added.shape != values.shape:
                    raise ValueError("a skip joins two shapes that differ. Project it, with SKIPL")
                values, scale = values + added, scale * skip.scale
            outputs.append(layer(outputs[-1].with_values(values * scale if scale != 1 else values)))
        return outputs[-1]


def stride_and_shrink(layers: Sequence[ArchLayer]) -> tuple[int, int]:
    """Return the total `stride` and `shrink` of these layers, applied in turn."""
    stride, shrink = 1, 0
    for layer in layers:
        stride, shrink = stride * layer.stride, shrink + stride * layer.shrink
    return stride, shrink
