"""Making a finished model able to write the letters and words of new texts."""

from collections.abc import Sequence

import torch

from sonant.console import log, some_of
from sonant.corpus.utterance import Utterance
from sonant.errors import SonantError
from sonant.model.model import Model
from sonant.recognition.decoding import language_of
from sonant.training.transfer import extend_rows


def with_letters(model: Model, utterances: Sequence[Utterance]) -> Model:
    """The model itself, or one whose heads have gained what they lack."""
    inventories, main = dict(model.inventories), model.text_head()
    for name in model.settings.text_heads:
        head = model.text_head(name)
        found = head.settings.inherit(inventories[name], utterances, model.settings.text)
        if found is None and head is main:
            lacking = set().union(*(head.units.unknown(head.text(one)) for one in utterances))
            raise SonantError(
                f"The model's units cannot spell: {some_of(sorted(lacking))}. "
                "Spell the text another way, or train again with sonant train --init."
            )
        inventories[name] = found or inventories[name]
    if inventories == model.inventories:
        return model
    if any(one.isdigit() for one in {*inventories[main.name]["symbols"]} - {*main.units.symbols}):
        log.warning("The model has never written digits. Numbers are learned sooner as words.")
    with torch.random.fork_rng(devices=[]):
        wider, weights = Model(model.settings, inventories), model.state_dict()
    for name in model.heads:
        extend_rows(model, wider, name, weights)
    wider.load_state_dict(weights)
    wider.lm, wider.lexicon = model.lm, model.lexicon
    if model.neural_lms:
        log.warning("The neural LM lacks the new letters, and is left out. Train one, and tune.")
    return wider.eval()


def add_words(model: Model, utterances: Sequence[Utterance]) -> list[str]:
    """To the LM and to any lexicon. Returns those that either lacked."""
    head = model.text_head()
    texts = (one.transcript(head.spelling.transcript) or "" for one in utterances)
    # In the order in which they were said, the words would give the texts away.
    words = sorted({word for own in head.spelling.sentences(texts) for word in own})
    language, new = language_of(model, head), list[str]()
    if model.lm and (new := [word for word in words if word not in language.lm_words]):
        model.lm = model.lm.with_words(new)
    if model.lexicon is not None:
        unlisted = [word for word in words if word not in model.lexicon]
        lexicon = model.lexicon | {word: list[str]() for word in unlisted}
        model.lexicon, new = dict(sorted(lexicon.items())), new + unlisted
    if language.pronouncer:
        language.pronouncer.add_words(words)
        model.inventories[head.name] = head.units.state()
    return list(dict.fromkeys(new))
