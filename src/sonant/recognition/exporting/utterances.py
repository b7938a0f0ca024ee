"""The main graph of a model that hears whole utterances.

It is traced for one utterance, and mapped over the batch. So padding costs nothing, and cannot
change a result.
"""

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from sonant.errors import import_extra
from sonant.model.frontends.base import AudioFrontend
from sonant.model.model import Model
from sonant.model.taps import Frames
from sonant.recognition.exporting.features import Extractor, count_of, lengthened
from sonant.recognition.exporting.graphs import OPSET, Graph, Named, Traceable, compare, runner
from sonant.recognition.exporting.heads import Ending
from sonant.recognition.exporting.normalising import normalised
from sonant.recognition.exporting.probes import probe, taps_of
from sonant.settings import Document

_TRACED_SECONDS = 0.713, 0.3
_CHECKED_SECONDS = 1.2371, 2.56, 0.0001, 0.0517
_BATCH = """
<ir_version: 8, opset_import: ["": {opset}]>
sonant (float[batch, count{channels}] samples, int64[batch] lengths)
    => (float[batch, time, {width}] {output}, int64[batch] frames) {{
  rows = SplitToSequence <keepdims = 0> (samples)
  counts = SplitToSequence <keepdims = 0> (lengths)
  results, sizes = SequenceMap <body = heard () => () {{}}> (rows, counts)
  frames = ConcatFromSequence <axis = 0> (sizes)
  longest = ReduceMax (frames)
  padded = SequenceMap <body = pad (float[?, {width}] own, int64[1] size, int64[1] most)
      => (float[?, {width}] whole) {{
    lacking = Sub (most, size)
    zero = Constant <value = int64[1] {{0}}> ()
    widths = Concat <axis = 0> (zero, zero, lacking, zero)
    whole = Pad (own, widths)
  }}> (results, sizes, longest)
  {output} = ConcatFromSequence <axis = 0, new_axis = 1> (padded)
}}
"""


class Utterances(nn.Module):
    def __init__(self, model: Model, frontend: AudioFrontend, ending: Ending) -> None:
        super().__init__()
        self.model, self.frontend, self.features = model, frontend, Extractor(frontend)
        self._ending = ending
        self.metadata: Document = {}

    def _hear(self, given: Named) -> Named:
        features = normalised(self.frontend, self.features(given["row"][: given["length"]]))
        inputs = Frames.of(lengthened(features, self.frontend.window))
        result = self._ending.read(self.model(inputs.values, inputs.lengths))[0]
        return {"result": result, "result_frames": count_of(result)[None]}

    def trace(self) -> Graph:
        rows = self._probes(*_TRACED_SECONDS)
        examples = [{"row": row, "length": torch.tensor(len(row))} for row in rows]
        return Traceable(self._hear, self, examples).trace()

    def finish(self, traced: Graph) -> Graph:
        channels = self.frontend.channels
        text = _BATCH.format(
            opset=OPSET,
            channels=f", {channels}" * (channels > 1),
            width=traced.graph.output[0].type.tensor_type.shape.dim[1].dim_value,
            output=self._ending.output,
        )
        graph = import_extra("onnx.parser", "onnx").parse_model(text)
        body = graph.graph.node[2].attribute[0].g
        for field in ("input", "node", "output"):
            getattr(body, field).extend(getattr(traced.graph, field))
        # Inside the body, a runtime would hold several copies of them.
        graph.graph.initializer.extend(traced.graph.initializer)
        return graph

    def check(self, graph: Graph, is_int8: bool) -> None:
        rows, name = self._probes(*_CHECKED_SECONDS), self._ending.output
        samples = pad_sequence(rows, batch_first=True, padding_value=9)
        lengths = torch.tensor(list(map(len, rows)))
        found = runner(graph)({"samples": samples.numpy(), "lengths": lengths.numpy()})
        for row, own, frames in zip(rows, found[name], found["frames"], strict=True):
            compare(name, own[:frames], self._ending.read(taps_of(self.model, row))[0], is_int8)

    def _probes(self, *seconds: float) -> list[torch.Tensor]:
        return [probe(self.frontend, int(one * self.frontend.rate) + 1) for one in seconds]
