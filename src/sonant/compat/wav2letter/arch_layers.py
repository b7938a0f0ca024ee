"""What flows between an architecture's layers.

The files count axes in column-major order, so their axis 0 is a tensor's last. The axes of time
and batch are followed through every change of shape, so that padding can be kept out of the sums.

The layers that work on all four axes.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sonant.model.taps import Frames
from sonant.utils.devices import beside

_TIME_MARKER, _BATCH_MARKER = (
    1_000_003,
    1_000_033,
)  # Primes, which no product of other sizes equals.


@dataclass(frozen=True)
class ArchTensor:
    values: Tensor  # Four axes.
    lengths: Tensor  # (B,)
    time_axis: int = 0
    batch_axis: int = 3

    @property
    def sizes(self) -> list[int]:
        return list(self.values.shape[::-1])

    def with_values(self, values: Tensor) -> "ArchTensor":
        return replace(self, values=values)

    def is_real(self) -> Tensor:
        """False on padding. It broadcasts against the values."""
        shape = [[1] * 4, [1] * 4]
        shape[0][~self.time_axis] = shape[1][~self.batch_axis] = -1
        frames = torch.arange(self.sizes[self.time_axis], device=self.values.device)
        return frames.view(shape[0]) < beside(self.lengths, frames).view(shape[1])

    def fill_padding(self, value: float = 0.0) -> Tensor:
        return self.values.where(self.is_real(), value)

    def require_feature_axes(self, *axes: int) -> None:
        if self.batch_axis in axes or self.time_axis in axes:
            raise ValueError("it acts on an axis that holds time or the batch. Put an RO before it")

    def permute(self, order: Sequence[int]) -> "ArchTensor":
        values = self.values.permute([3 - axis for axis in reversed(order)])
        return ArchTensor(
            values, self.lengths, order.index(self.time_axis), order.index(self.batch_axis)
        )

    def view(self, wanted: Sequence[int]) -> "ArchTensor":
        """-1 is inferred, and 0 keeps a size."""
        real = {
            _TIME_MARKER: self.sizes[self.time_axis],
            _BATCH_MARKER: self.sizes[self.batch_axis],
        }
        old = list(map(int, self.sizes))  # In a trace, they are tensors.
        old[self.time_axis], old[self.batch_axis] = real
        new = [size or before for size, before in zip(wanted, old, strict=True)]
        new = [math.prod(old) // -math.prod(new) if size < 0 else size for size in new]
        if math.prod(new) != math.prod(old) or not all(
            one in new and math.prod(new[: new.index(one)]) == math.prod(old[: old.index(one)])
            for one in real
        ):
            raise ValueError("it does not fit, or mixes time or the batch with another axis")
        values = self.values.reshape([real.get(size, size) for size in reversed(new)])
        return ArchTensor(values, self.lengths, *map(new.index, real))

    def to_frames(self) -> Frames:
        """With every other axis as features."""
        values = self.values.movedim((3 - self.batch_axis, 3 - self.time_axis), (0, 1))
        return Frames(values.flatten(2), self.lengths)

    def map_frames(self, layer: Callable[[Frames], Tensor]) -> "ArchTensor":
        """Apply a layer that reads sequences of the features on axis 0."""
        self.require_feature_axes(0)
        if (frames := self.to_frames()).values.size(2) != self.sizes[0]:
            raise ValueError("it needs all its features on axis 0. Put a V or RO before it")
        frames = replace(frames, values=frames.masked_values())
        return self.with_values(
            layer(frames)[:, :, None].movedim((0, 1), (3 - self.batch_axis, 3 - self.time_axis))
        )


SAME = -1
"""In place of a padding: whatever gives ⌈T / stride⌉ frames."""
_EPSILON = 1e-5


class ArchLayer(nn.Module):
    stride = 1
    shrink = 0
    """T frames become ⌈(T - shrink) / stride⌉."""

    def forward(self, flow: ArchTensor) -> ArchTensor:
        raise NotImplementedError


class ArchLambda(ArchLayer):
    def __init__(self, function: Callable[[ArchTensor], ArchTensor]) -> None:
        super().__init__()
        self._function = function

    def forward(self, flow: ArchTensor) -> ArchTensor:
        return self._function(flow)


class ArchActivation(ArchLayer):
    """A function of each value, or of the values along one axis of features."""

    def __init__(self, function: Callable[..., Tensor], axis: int | None = None) -> None:
        super().__init__()
        self.function, self._axis = function, axis

    def forward(self, flow: ArchTensor) -> ArchTensor:
        if self._axis is None:
            return flow.with_values(self.function(flow.values))
        flow.require_feature_axes(self._axis)
        return flow.with_values(self.function(flow.values, 3 - self._axis))


class ArchParamActivation(ArchLayer):
    """A function of each value and a parameter that lies along axis 0."""

    def __init__(self, function: Callable[[Tensor, Tensor], Tensor], size: int, start: float):
        super().__init__()
        self._function, self.value = function, nn.Parameter(torch.full((size,), start))

    def forward(self, flow: ArchTensor) -> ArchTensor:
        return flow.with_values(self._function(flow.values, self.value))


class ArchPad(ArchLayer):
    def __init__(self, value: float, *widths: int) -> None:
        super().__init__()
        self._value, self._padding = value, [*widths, *[0] * (8 - len(widths))]
        self.shrink = -sum(widths[:2])

    def forward(self, flow: ArchTensor) -> ArchTensor:
        added = [sum(self._padding[2 * axis :][:2]) for axis in range(4)]
        if added[flow.batch_axis] or added[flow.time_axis] != -self.shrink:
            raise ValueError("it can pad time only on axis 0, and never the batch")
        values = F.pad(flow.fill_padding(self._value), self._padding, value=self._value)
        return replace(flow, values=values, lengths=flow.lengths - self.shrink)


class ArchWeightLayer(ArchLayer):
    """The weight is a matrix with a row for each output, so that Muon can take it."""

    def __init__(self, shape: Sequence[int], has_bias: bool) -> None:
        super().__init__()
        self._shape, bound = tuple(shape), math.sqrt(3 / math.prod(shape[1:]))
        self.weight = nn.Parameter(torch.empty(shape).uniform_(-bound, bound).flatten(1))
        self.bias = nn.Parameter(torch.zeros(shape[0])) if has_bias else None
        self.gain: nn.Parameter | None = None

    def add_weight_norm(self, axis: int) -> None:
        """Learn the length of each slice along `axis` apart from its direction."""
        if axis >= len(self._shape):
            raise ValueError(f"this layer's weight has no axis {axis}")
        kept = axis if len(self._shape) == 2 else 3 - axis
        self._norm_dims = [at for at in range(len(self._shape)) if at != kept]
        self.gain = nn.Parameter(self._norms().detach())

    def _norms(self) -> Tensor:
        return torch.linalg.vector_norm(self.weight.view(self._shape), 2, self._norm_dims, True)

    def effective_weight(self) -> Tensor:
        weight = self.weight.view(self._shape)
        return weight if self.gain is None else weight * (self.gain / self._norms())


class ArchLinear(ArchWeightLayer):
    def __init__(self, inputs: int, outputs: int, has_bias: bool = True) -> None:
        super().__init__((outputs, inputs), has_bias)

    def forward(self, flow: ArchTensor) -> ArchTensor:
        flow.require_feature_axes(0)
        if flow.sizes[0] != self._shape[1]:
            raise ValueError(f"it takes {self._shape[1]} features on axis 0")
        return flow.with_values(F.linear(flow.values, self.effective_weight(), self.bias))


class ConvWindow:
    """How a convolution or a pooling slides. Each pair is for time, and then for height."""

    def __init__(
        self,
        kernel: tuple[int, int],
        stride: tuple[int, int] = (1, 1),
        pad: tuple[int, int] = (0, 0),
        dilation: tuple[int, int] = (1, 1),
        future: float = 0.5,
    ) -> None:
        self.kernel, self.stride, self.dilation = kernel[::-1], stride[::-1], dilation[::-1]
        reach = [(size - 1) * gap for size, gap in zip(kernel, dilation, strict=True)]
        time, height = (
            own if one == SAME else 2 * one for own, one in zip(reach, pad, strict=True)
        )
        after = math.ceil(time * future)
        self._padding = time - after, after, height // 2, height - height // 2
        self.shrink = reach[0] - time

    def slide(
        self, flow: ArchTensor, fill: float, function: Callable[[Tensor], Tensor]
    ) -> ArchTensor:
        if (flow.time_axis, flow.batch_axis) != (0, 3):
            raise ValueError(
                "it needs the axes (time, height, channels, batch). Put an RO before it"
            )
        values = function(F.pad(flow.fill_padding(fill), self._padding, value=fill))
        return ArchTensor(values, -((self.shrink - flow.lengths) // self.stride[1]))


class ArchConv(ArchWeightLayer):
    def __init__(
        self, inputs: int, outputs: int, window: ConvWindow, has_bias: bool = True, groups: int = 1
    ) -> None:
        if inputs % groups or outputs % groups:
            raise ValueError(f"its channels do not divide into {groups} groups")
        super().__init__((outputs, inputs // groups, *window.kernel), has_bias)
        self._inputs, self._window, self._groups = inputs, window, groups
        self.stride, self.shrink = window.stride[1], window.shrink

    def forward(self, flow: ArchTensor) -> ArchTensor:
        window = self._window

        def convolve(x: Tensor) -> Tensor:
            if x.size(1) != self._inputs:
                raise ValueError(f"it takes {self._inputs} channels on axis 2")
            return F.conv2d(
                x,
                self.effective_weight(),
                self.bias,
                window.stride,
                0,
                window.dilation,
                self._groups,
            )

        return window.slide(flow, 0.0, convolve)


class ArchPool(ArchLayer):
    def __init__(self, is_max: bool, window: ConvWindow) -> None:
        super().__init__()
        self._is_max, self._window = is_max, window
        self.stride, self.shrink = window.stride[1], window.shrink

    def forward(self, flow: ArchTensor) -> ArchTensor:
        window = self._window
        pool, fill = (F.max_pool2d, -1e4) if self._is_max else (F.avg_pool2d, 0.0)
        return window.slide(flow, fill, lambda x: pool(x, window.kernel, window.stride))


def _masked_moments(flow: ArchTensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The mean and variance of the real values."""
    dims = [3 - axis for axis in axes]
    count = flow.is_real().expand_as(flow.values).sum(dims, keepdim=True).clamp(min=1)
    mean = flow.fill_padding().sum(dims, keepdim=True) / count
    squares = flow.with_values(flow.values - mean).fill_padding().square()
    return mean, squares.sum(dims, keepdim=True) / count


class ArchLayerNorm(ArchLayer):
    """As in flashlight, one gain and one bias serve every value."""

    def __init__(self, *axes: int) -> None:
        super().__init__()
        self._axes = axes
        self.gain, self.bias = nn.Parameter(torch.ones(1)), nn.Parameter(torch.zeros(1))

    def forward(self, flow: ArchTensor) -> ArchTensor:
        axes = [axis for axis in self._axes if axis != flow.batch_axis]
        if not axes:
            raise ValueError("it would normalise over the batch alone. Write LN 0 1 2")
        mean, variance = _masked_moments(flow, axes)
        return flow.with_values(
            (flow.values - mean) * (self.gain * (variance + _EPSILON).rsqrt()) + self.bias
        )


class ArchBatchNorm(ArchLayer):
    def __init__(self, size: int, *axes: int) -> None:
        super().__init__()
        self._axes = axes
        self.gain, self.bias = nn.Parameter(torch.ones(size)), nn.Parameter(torch.zeros(size))
        self.running = nn.Buffer(torch.stack([torch.zeros(size), torch.ones(size)]))

    def forward(self, flow: ArchTensor) -> ArchTensor:
        flow.require_feature_axes(*self._axes)
        shape = [size if axis in self._axes else 1 for axis, size in enumerate(flow.sizes)][::-1]
        mean, variance = self.running.view(2, *shape)
        if self.training:
            mean, variance = _masked_moments(
                flow, [axis for axis in range(4) if axis not in self._axes]
            )
            now = torch.stack([mean, variance]).detach().flatten(1)
            self.running.copy_(self.running.lerp(now, 0.1).where(now.isfinite(), self.running))
        scale = self.gain.view(shape) * (variance + _EPSILON).rsqrt()
        return flow.with_values((flow.values - mean) * scale + self.bias.view(shape))


class ArchSpecAugment(ArchLayer):
    """SpecAugment, on the axes (time, frequency)."""

    def __init__(self, band: int, bands: int, span: int, share: float, spans: int) -> None:
        super().__init__()
        (
            self._max_freq_width,
            self._freq_masks,
            self._max_time_width,
            self._max_time_ratio,
            self._time_masks,
        ) = (
            band,
            bands,
            span,
            share,
            spans,
        )

    def forward(self, flow: ArchTensor) -> ArchTensor:
        if (flow.time_axis, flow.batch_axis) != (0, 3):
            raise ValueError("it needs the axes (time, frequency, channels, batch)")
        if not self.training:
            return flow
        bins = torch.full_like(flow.lengths, flow.sizes[1])
        widest = (self._max_time_ratio * flow.lengths).clamp(max=self._max_time_width)
        times = _sample_masks(flow.lengths, widest, self._time_masks, flow.sizes[0])
        bands = _sample_masks(
            bins, bins.clamp(max=self._max_freq_width), self._freq_masks, flow.sizes[1]
        )
        masked = (
            beside(times, flow.values)[:, None, None] | beside(bands, flow.values)[:, None, :, None]
        )
        return flow.with_values(flow.values.masked_fill(masked, 0))


def _sample_masks(sizes: Tensor, widest: Tensor, count: int, room: int) -> Tensor:  # (B, room)
    draws = torch.rand(2, count, len(sizes))
    widths = (draws[0] * widest).floor()
    starts = (draws[1] * (sizes - widths + 1)).floor()[..., None]
    places = torch.arange(room)
    return ((places >= starts) & (places < starts + widths[..., None])).any(dim=0)


class TdsBlock(ArchLayer):
    """Hannun et al., 2019: a convolution over time, then two layers over all the features."""

    def __init__(
        self,
        channels: int,
        kernel: int,
        height: int,
        dropout: float = 0.0,
        inner: int = 0,
        ahead: int = SAME,
        norm_has_time: bool = True,
    ) -> None:
        super().__init__()
        if ahead >= kernel:
            raise ValueError("its right padding must be less than its kernel")
        future = 0.5 if ahead == SAME else (ahead - 0.5) / max(kernel - 1, 1)
        window, width = ConvWindow((kernel, 1), pad=(SAME, 0), future=future), channels * height
        self.convolution, self.dropout = (
            ArchConv(channels, channels, window),
            nn.Dropout(dropout),
        )
        self.expand, self.project = (
            nn.Linear(width, inner or width),
            nn.Linear(inner or width, width),
        )
        axes = (0, 1, 2) if norm_has_time else (1, 2)
        self.first_norm, self.second_norm = ArchLayerNorm(*axes), ArchLayerNorm(*axes)

    def forward(self, flow: ArchTensor) -> ArchTensor:
        change = self.dropout(self.convolution(flow).values.relu())
        flow = self.first_norm(flow.with_values(flow.values + change))
        inner = self.dropout(self.expand(flow.values.flatten(1, 2).mT).relu())  # (B, T, inner)
        change = self.dropout(self.project(inner)).mT.reshape(flow.values.shape)
        return self.second_norm(flow.with_values(flow.values + change))


class ArchSequential(ArchLayer):
    def __init__(self, layers: Sequence[ArchLayer]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.stride, self.shrink = stride_and_shrink(layers)

    def forward(self, flow: ArchTensor) -> ArchTensor:
        for layer in self.layers:
            flow = layer(flow)
        return flow


class ArchResidual(ArchSequential):
    """`skips` has, for each, the layer that it comes from, the one that it goes to, and a scale."""

    def __init__(
        self, layers: Sequence[ArchLayer], skips: Sequence[tuple[int, int, float, ArchSequential]]
    ):
        super().__init__(layers)
        if any(not 0 <= start < end - 1 <= len(layers) for start, end, _, _ in skips):
            raise ValueError(
                f"a skip must go forward over a layer, from 0 to {len(layers) + 1} at most"
            )
        self._skips = [skip[:3] for skip in skips]
        self.projections = nn.ModuleList(skip[3] for skip in skips)

    def forward(self, flow: ArchTensor) -> ArchTensor:
        outputs = [flow]
        for number, layer in enumerate([*self.layers, nn.Identity()], start=1):
            values, scale = outputs[-1].values, 1.0
            for (start, end, factor), projection in zip(self._skips, self.projections, strict=True):
                if end == number:
                    if (added := projection(outputs[start]).values).shape != values.shape:
                        raise ValueError(
                            "a skip joins two shapes that differ. Project it, with SKIPL"
                        )
                    values, scale = values + added, scale * factor
            outputs.append(layer(outputs[-1].with_values(values * scale if scale != 1 else values)))
        return outputs[-1]


def stride_and_shrink(layers: Sequence[ArchLayer]) -> tuple[int, int]:
    """The stride and the shrink of the layers in a row."""
    stride, shrink = 1, 0
    for layer in layers:
        stride, shrink = stride * layer.stride, shrink + stride * layer.shrink
    return stride, shrink
