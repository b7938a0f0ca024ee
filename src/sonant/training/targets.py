"""Giving each example its heads' targets, and finding those that cannot have them."""

from collections.abc import Sequence

from sonant.corpus.cache import Example
from sonant.corpus.utterance import Problem
from sonant.model.encoders.pretrained import PretrainedSettings
from sonant.model.heads.base import NoTargetError
from sonant.model.model import Model


def attach_targets(
    model: Model, examples: Sequence[Example], heads: Sequence[str], is_training: bool = False
) -> list[Problem]:
    """An example gets no target for a head that cannot learn from it, and the reason is listed."""
    problems = []
    _expect(model, examples, heads)
    for example in examples:
        example.targets, example.min_frames, reason = {}, 1, None
        for name in heads:
            head = model.head(name)
            try:
                target = head.target(example.utterance)
                if is_training:
                    head.check_training(example.utterance)
            except NoTargetError as error:
                reason = reason or str(error)
                continue
            needed, stride = head.min_frames(target), model.taps[head.tap].stride
            if (input_frames := (needed - 1) * stride + model.frontend.window) <= example.frames:
                example.targets[name] = target
                if example.stored:
                    input_frames = (needed - 1) * stride // model.stride_of(example.stored[0]) + 1
                example.min_frames = max(example.min_frames, input_frames)
            else:
                is_ours = not isinstance(encoder := model.settings.encoder, PretrainedSettings)
                can_lower = is_ours and encoder.stride > 1
                cure = "lower model.encoder.stride" if can_lower else "leave out that head"
                given = max((example.frames - model.frontend.window) // stride + 1, 0)
                reason = reason or (
                    f"it is too short for its text: {example.seconds:.2f} s gives "
                    f"{given} frames, and '{name}' needs {needed}. "
                    f"Check the transcript, or {cure}."
                )
        if reason:
            problems.append(example.utterance.problem(reason))
    return problems


def widest_strides(model: Model, examples: Sequence[Example], heads: Sequence[str]) -> list[float]:
    """For each example, the input frames that it has for each output frame that it needs."""
    strides = []
    _expect(model, examples, heads)
    for example in examples:
        for head in map(model.head, heads):
            try:
                needed = head.min_frames(head.target(example.utterance))
            except NoTargetError:
                continue
            strides.append((example.frames - 1) / model.frontend.stride / max(needed - 1, 1e-9))
    return strides


def _expect(model: Model, examples: Sequence[Example], heads: Sequence[str]) -> None:
    for name in heads:
        model.head(name).expect(example.utterance for example in examples)
