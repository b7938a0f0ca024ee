"""Making an ONNX graph by tracing a function of a model, and holding it to PyTorch.

A trace keeps whatever Python decided for its example, so no graph is trusted until it has given
the right answers at other sizes.
"""

import io
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from sonant.errors import SonantError, import_extra
from sonant.recognition.exporting.rewrites import Rewriting

OPSET = 17
_TOLERANCE, _INT8_TOLERANCE = 5e-3, 0.25
_RULED_OUT = -1e4

Graph = Any  # An `onnx.ModelProto`.
Named = dict[str, Tensor]
Arrays = Mapping[str, NDArray[Any]]


class ExportError(SonantError):
    def __init__(self, cause: str) -> None:
        super().__init__(
            f"Nothing was exported: {cause}. If the model has a plug-in, keep its sizes and "
            "lengths as tensors (x.size(0), not len(x)). Otherwise, run it with sonant.load."
        )


@dataclass(frozen=True)
class Traceable:
    function: Callable[[Named], Named]
    owner: nn.Module
    """It holds every weight that the function uses."""
    examples: Sequence[Named]
    """The first is traced. An axis is left open if its size differs in the others."""

    def trace(self) -> Graph:
        calls = [one | self.function(one) for one in self.examples]
        inputs, axes = list(self.examples[0]), {}
        for name in calls[0]:
            sizes = enumerate(zip(*(call[name].shape for call in calls), strict=True))
            axes[name] = {at: f"{name}_{at}" for at, own in sizes if len(set(own)) > 1}
        with explaining("it cannot be traced"), warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                _Call(self).eval(),
                tuple(self.examples[0].values()),
                file := io.BytesIO(),  # type: ignore[arg-type]
                input_names=inputs,
                output_names=list(calls[0])[len(inputs) :],
                dynamic_axes=axes,
                opset_version=OPSET,
                dynamo=False,
            )
        return import_extra("onnx", "onnx").load_from_string(file.getvalue())

    def checked(self) -> Graph:
        run = runner(graph := self.trace())
        for example in self.examples:
            found = run({name: one.numpy() for name, one in example.items()})
            for name, wanted in self.function(example).items():
                compare(name, found[name], wanted)
        return graph


class _Call(nn.Module):
    def __init__(self, traceable: Traceable) -> None:
        super().__init__()
        self.owner, self._traceable = traceable.owner, traceable

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        named = dict(zip(self._traceable.examples[0], inputs, strict=True))
        with Rewriting():
            # Without the copy, an output that is also an input would lose one of its names.
            return tuple(one.clone() for one in self._traceable.function(named).values())


def runner(graph: Graph) -> Callable[[Arrays], Arrays]:
    runtime = import_extra("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    with explaining("ONNX Runtime cannot open its graph"):
        session = runtime.InferenceSession(
            graph.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )
    names = [one.name for one in session.get_outputs()]

    def run(inputs: Arrays) -> Arrays:
        with explaining("its graph fails on an input of another size"):
            return dict(zip(names, session.run(names, inputs), strict=True))

    return run


def compare(name: str, found: NDArray[Any], wanted: Tensor, is_int8: bool = False) -> None:
    """Rounding to 8 bits is judged on average, and otherwise every value is."""
    if found.shape != wanted.shape:
        raise ExportError(f"its {name} would be {found.shape}, and not {tuple(wanted.shape)}")
    ours, theirs = (np.maximum(one, _RULED_OUT) for one in (found, wanted.numpy()))
    errors = np.abs(ours - theirs) / (1 + np.abs(theirs))
    if is_int8 and not errors.mean() < _INT8_TOLERANCE:
        raise SonantError(f"In 8 bits, {name} is off by {errors.mean():.0%}. Leave out --int8.")
    if not (is_int8 or (worst := errors.max(initial=0)) < _TOLERANCE):
        raise ExportError(f"its {name} would differ from the model's, by {worst:.1%}")


def numbered(prefix: str, tensors: Sequence[Tensor]) -> Named:
    return {f"{prefix}{at}": one for at, one in enumerate(tensors)}


def starting(prefix: str, named: Named) -> tuple[Tensor, ...]:
    return tuple(one for name, one in named.items() if name.startswith(prefix))


@contextmanager
def explaining(cause: str) -> Iterator[None]:
    try:
        yield
    except SonantError:
        raise
    except Exception as error:  # These libraries' errors have no narrower base.
        reason = str(error).strip().partition("\n")[0][:300]
        raise ExportError(f"{cause} ({reason})") from error
