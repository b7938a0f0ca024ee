"""What each kind of head adds to the main graph, and the further graphs that it needs."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from sonant.errors import SonantError
from sonant.model.heads.asg import AsgHead
from sonant.model.heads.attention import AttentionHead
from sonant.model.heads.base import TextHead
from sonant.model.heads.ctc import CtcHead
from sonant.model.heads.transducer import TransducerHead
from sonant.model.taps import Frames, Taps
from sonant.recognition.exporting.graphs import Named, Traceable, numbered, starting
from sonant.search.lattices import USUAL_MAX_TOKENS
from sonant.settings import Document


@dataclass(frozen=True)
class Ending:
    kind: str
    output: str
    read: Callable[[Taps], Tensor]  # (B, T, D)
    metadata: Document
    parts: dict[str, Traceable] = field(default_factory=dict)
    constants: Named = field(default_factory=dict)
    """Further outputs of the main graph."""


def ending_of(head: TextHead) -> Ending:
    if isinstance(head, CtcHead):
        return Ending("ctc", "log_probs", head, {"blank": head.blank})
    if isinstance(head, AsgHead):
        return _asg(head)
    if isinstance(head, TransducerHead):
        return _transducer(head)
    if isinstance(head, AttentionHead):
        return _attention(head)
    raise SonantError(
        f"The head '{head.name}' is of the kind {head.settings.kind}, which has no form as a "
        "graph. Name a ctc, asg, transducer or attention head with --head."
    )


def _asg(head: AsgHead) -> Ending:
    writing, layout = head.labels.writing, head.labels.layout

    def read(taps: Taps) -> Tensor:
        return head.scores(taps).log_softmax(dim=-1)[..., torch.tensor(layout.columns)]

    metadata = {
        "state_units": writing.units.tolist(),
        "state_copies": writing.copies.tolist(),
        "may_start": layout.may_start.tolist(),
        "may_end": layout.may_end.tolist(),
    }
    constants = {"transitions": torch.tensor(head.moves())}
    return Ending("asg", "log_probs", read, metadata, constants=constants)


def _transducer(head: TransducerHead) -> Ending:
    def read(taps: Taps) -> Tensor:
        return head.joiner.hear(head.norm(taps[head.tap].values))

    def start(given: Named, count: int = 1) -> Named:
        return numbered("state", head.decoder.start(count, ()))

    def step(given: Named) -> Named:
        decoded = head.decoder(given["tokens"][:, None], starting("state", given), ())
        predicted = head.joiner.recall(decoded.features[:, 0])
        return {"predicted": predicted} | numbered("next_state", decoded.state)

    def join(given: Named) -> Named:
        return {"log_probs": head.joiner(given["encoded"], given["predicted"])}

    width, counts = head.joiner.hear.out_features, (3, 1)
    steps = [one for n in counts for one in _steps(step, start({}, n), n, head.blank)]
    pairs = [{name: torch.randn(n, width) for name in ("encoded", "predicted")} for n in counts]
    parts = {
        "start": Traceable(start, head, [{}]),
        "decoder": Traceable(step, head, steps),
        "joiner": Traceable(join, head, pairs),
    }
    metadata = {"blank": head.blank, "max_frame_tokens": USUAL_MAX_TOKENS}
    return Ending("transducer", "encoded", read, metadata, parts)


def _attention(head: AttentionHead) -> Ending:
    def start(given: Named) -> Named:
        state, memory = head.begin({head.tap: Frames(given["encoded"], given["frames"])})
        return numbered("state", state) | numbered("memory", memory)

    def step(given: Named) -> Named:
        state, memory = starting("state", given), starting("memory", given)
        log_probs, decoded = head(given["tokens"][:, None], state, memory)
        outputs = {"log_probs": log_probs[:, 0], "attention": decoded.attention[:, 0]}
        return outputs | numbered("next_state", decoded.state)

    width, heard, steps = head.context.taps[head.tap].width, [], []
    for frames, rows in (([7, 5], 3), ([40, 1, 13], 1), ([1], 2)):
        encoded = torch.randn(len(frames), max(frames), width)
        heard.append({"encoded": encoded, "frames": torch.tensor(frames)})
        state = starting("state", begun := start(heard[-1]))
        begun |= numbered("state", [one.repeat_interleave(rows, 0) for one in state])
        steps += _steps(step, begun, rows * len(frames), head.end)
    own = head.settings
    metadata = {"end": head.end, "backward": own.backward, "max_rate": own.max_rate}
    parts = {"start": Traceable(start, head, heard), "decoder": Traceable(step, head, steps)}
    return Ending("attention", "encoded", lambda taps: taps[head.tap].values, metadata, parts)


def _steps(step: Callable[[Named], Named], begun: Named, rows: int, first: int) -> list[Named]:
    """The inputs of a decoder's first few steps, the latest first."""
    steps = [{"tokens": torch.full([rows], first)} | begun]
    for _ in range(2):
        state = numbered("state", starting("next_state", step(steps[0])))
        steps.insert(0, steps[0] | {"tokens": torch.randint(first + 1, [rows])} | state)
    return steps
