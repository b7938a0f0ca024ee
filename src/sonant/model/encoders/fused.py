"""Swapping the fused CPU kernels of `kernels/encoder_*` into a plain PyTorch model.

`use_fused_kernels(model)` is the one call that does so. The kernels need numba, whose import takes
longer than they save on half an hour of audio. So the callers are those that load numba anyway:
training, streaming, alignment and the compiled searches. Importing this module does not load it.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from sonant.kernels import LANES, PATCH_BINS
from sonant.model.encoders import blocks
from sonant.model.encoders.base import EncoderCache, Packing
from sonant.model.encoders.fused_ops import BatchArrays, RecordedBlocks, block_ops
from sonant.model.encoders.subsampling import PatchSubsampling
from sonant.model.taps import Frames
from sonant.utils.devices import cpu_has

_MIN_FUSED_SECONDS = 30.0  # Even with numba imported, loading the kernels does not pay on less.
_fuse_in_inference = ContextVar("fuse_in_inference", default=False)
_per_thread = threading.local()


def use_fused_kernels(model: nn.Module) -> None:
    """Give the model's encoder blocks and patch subsampling their fused forward passes, in place.

    The parameters and the state dict do not change, and the outputs change only by rounding. The
    fused modules fall back on the plain code for whatever the kernels cannot do, such as a GPU.
    """
    for module in model.modules():
        if type(module) is blocks.EncoderBlock:
            module.__class__ = FusedEncoderBlock
        elif type(module) is PatchSubsampling:
            module.__class__ = FusedPatchSubsampling
        elif type(stack := vars(module).get("stack")) is blocks.BlockStack:
            stack.__class__ = FusedBlockStack


def gains_from_bfloat16() -> bool:
    """Return whether the kernels train faster in mixed precision on this processor.

    AMD's multiply bfloat16 at twice the rate of float32. Intel's, which have AMX for that, do not.
    """
    return cpu_has("avx512_bf16") and not cpu_has("amx_bf16")


@contextmanager
def fused_inference(seconds: float) -> Iterator[None]:
    """Enter inference mode for this much audio. If it is long, fused modules use their kernels.

    Outside this context, a batch goes through the kernels only with gradients or under autocast.
    """
    token = _fuse_in_inference.set(seconds >= _MIN_FUSED_SECONDS or _fuse_in_inference.get())
    try:
        with torch.inference_mode():
            yield
    finally:
        _fuse_in_inference.reset(token)


class FusedEncoderBlock(blocks.EncoderBlock):
    """Runs a batch through the layer as one autograd operation, and a stream's chunk in NumPy."""

    def forward(self, x: Tensor, context: blocks.Context) -> Tensor:
        if isinstance(context, Packing):
            if _can_fuse(x, self.branches[0].expand, x.size(1)):
                return self._forward_packed(x.float(), context)
        # Export also runs chunks, but not in inference mode, since it must see every operation.
        elif torch.is_inference_mode_enabled() and x.is_cpu and x.dtype == torch.float32:
            return self._forward_chunk(x, context)
        return super().forward(x, context)

    def _forward_packed(self, x: Tensor, packing: Packing) -> Tensor:
        from sonant.kernels.encoder_ops import run_fused

        scales = [branch.dropout_scales(x, packing).numpy() for branch in self.branches]
        return run_fused(block_ops(self, BatchArrays.of(packing), scales), x)

    def _forward_chunk(self, x: Tensor, cache: EncoderCache) -> Tensor:
        if self not in cache:
            cache[self] = [_streaming_kernel(branch) for branch in self.branches]
        for branch, kernel in zip(self.branches, cache[self], strict=True):
            if kernel:
                array = x.numpy()
                x = torch.from_numpy(array + branch.scale * kernel(array))
            else:
                x = branch(x, cache)
        return self.norm(x)


class FusedBlockStack(blocks.BlockStack):
    """Trains all the layers as one autograd operation, by replaying a recording of their kernels.

    At a small model's size, calling each kernel from Python would add half to their time.
    The results are the same, bit for bit, as those of running the layers one by one.
    """

    def __call__(self, x: Tensor, context: blocks.Context) -> list[Tensor]:
        if not (isinstance(context, Packing) and self._can_replay(x)):
            return super().__call__(x, context)
        batch = BatchArrays.of(context)
        recordings = vars(_per_thread).setdefault("recordings", WeakKeyDictionary())
        if self in recordings and recordings[self].is_in_use:
            return super().__call__(x, context)
        if self not in recordings or not recordings[self].suits(batch):
            room = [size + size // 4 for size in batch.sizes]
            if self in recordings:  # Its memory is freed before more is taken.
                room = list(map(max, room, recordings.pop(self).room))
            recordings[self] = RecordedBlocks(self.blocks, x.size(1), *room)
        return recordings[self](x, context, batch)

    def _can_replay(self, x: Tensor) -> bool:
        """Return whether the layers' input needs a gradient, and nothing must see each one run."""
        if not (x.requires_grad and x.dtype == torch.float32 and torch.is_grad_enabled()):
            return False
        return all(
            type(block) is FusedEncoderBlock
            and _can_fuse(x, block.branches[0].expand, x.size(1))
            and not ("forward" in vars(block) or block._forward_hooks or block._forward_pre_hooks)
            for block in self.blocks
        )


class FusedPatchSubsampling(PatchSubsampling):
    """Computes the patch embedding as one autograd operation, if its input needs no gradient."""

    def forward(self, inputs: Frames) -> tuple[Tensor, Packing]:
        widths = self.patch.out_features, self.project.out_features
        is_supported = self.patch_bins == PATCH_BINS and not inputs.values.requires_grad
        if not (is_supported and _can_fuse(inputs.values, self.patch, *widths)):
            return super().forward(inputs)
        from sonant.kernels import encoder_ops as ops

        stride = self.receptive_field.stride
        packing = Packing((inputs.lengths + stride - 1) // stride, inputs.values[:, ::stride])
        # Lay the utterances end to end, with a stride of zeros that the windows at each end share.
        offsets = (packing.offsets + np.arange(len(packing.offsets))) * stride
        x = np.zeros((offsets[-1], inputs.values.size(2)), np.float32)
        features = inputs.values.float().numpy()
        for row, length in enumerate(inputs.lengths.tolist()):
            start = offsets[row] + self.receptive_field.left
            x[start : start + length] = features[row, :length]
        rows = packing.batch_index.numpy()
        params = [self.patch.weight, self.patch.bias, self.project.weight, self.project.bias]
        op = ops.PatchEmbedOp(params, starts=(np.arange(len(rows)) + rows) * stride)
        return ops.run_fused([op], torch.from_numpy(x)), packing


def _can_fuse(x: Tensor, first_layer: nn.Module, *widths: int) -> bool:
    is_supported = x.is_cpu and x.dtype == torch.float32
    if is_mixed := x.is_cpu and torch.is_autocast_enabled("cpu"):
        # PyTorch's own bfloat16 products use AMX where there is any, and the kernels do not.
        is_supported = torch.get_autocast_dtype("cpu") == torch.bfloat16 and not cpu_has("amx_bf16")
    # torch.compile, and forward hooks such as K-FAC's, must see the plain modules run.
    is_watched = torch.compiler.is_compiling() or bool(first_layer._forward_hooks)
    if not is_supported or is_watched or any(width % LANES for width in widths):
        return False
    return is_mixed or torch.is_grad_enabled() or _fuse_in_inference.get()


def _streaming_kernel(branch: blocks.ResidualBranch) -> Callable[[Any], Any] | None:
    """Return the branch as a function of one stream's chunks, in NumPy. Attention has none."""
    from sonant.kernels import encoder_streaming

    params = [param.detach().numpy() for param in branch.parameters()]
    if isinstance(branch, blocks.FeedForward):
        return partial(encoder_streaming.feed_forward, params=params)
    if isinstance(branch, blocks.ConvModule):
        past = np.zeros((branch.left_context, branch.kernel.size(1)), np.float32)
        return partial(encoder_streaming.conv_module, params=params, past=past)
    return None
