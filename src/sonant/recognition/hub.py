"""Opening a Hugging Face CTC model, or a folder with one, as a model of ours."""

import math
import os
from typing import Any, get_args

import torch

from sonant.errors import SonantError
from sonant.model.encoders.pretrained import Family, shaping_keys
from sonant.model.files import HUB_PREFIX
from sonant.model.hub import fetching, safely
from sonant.model.model import Model, ModelSettings
from sonant.text.policy import case_of


def load_from_hub(name: str) -> Model:
    network, tokenizer, extractor = _fetch(os.path.expanduser(name))
    config, vocabulary = network.config, tokenizer.get_vocab()
    gap, special = tokenizer.word_delimiter_token, set(tokenizer.all_special_tokens)
    rows = {
        " " if token == gap else token: row
        for token, row in sorted(vocabulary.items(), key=lambda item: item[1])
        if row < config.vocab_size and (token == gap or token not in special)
    }
    letters = [symbol for symbol in rows if len(symbol) > 1 or not symbol.isalnum()]
    document = {
        "text": {
            "case": case_of(list(rows)),
            "alphabet": [one for one in letters if one not in " '"],
        },
        "frontend": {
            "kind": "waveform",
            "sample_rate": extractor.sampling_rate,
            "normalise": "utterance" if extractor.do_normalize else "none",
        },
        "encoder": {
            "kind": "pretrained",
            "family": config.model_type,
            "config": shaping_keys(config.model_type, config.to_dict()),
            "width": config.hidden_size,
            "layers": config.num_hidden_layers,
            "stride": math.prod(config.conv_stride),
        },
        "heads": {"ctc": "ctc"},
    }
    with torch.device("meta"):  # Every weight is about to be replaced.
        model = Model(ModelSettings.parse(document), {"ctc": {"symbols": list(rows)}})
    order = [*rows.values(), config.pad_token_id]  # Its padding token is the blank.
    base, output = network.base_model.state_dict(), network.lm_head.state_dict()
    weights = {f"encoder.network.{key}": one for key, one in base.items()}
    weights |= {f"heads.ctc.output.{key}": one[order] for key, one in output.items()}
    model.load_state_dict(weights, assign=True)
    return model.eval()


def _fetch(name: str) -> tuple[Any, Any, Any]:
    with fetching(name) as transformers:
        config = transformers.PretrainedConfig.get_config_dict(name)[0]
        is_ctc = any(one.endswith("ForCTC") for one in config.get("architectures") or ())
        if (
            config.get("model_type") not in get_args(Family)
            or not is_ctc
            or config.get("add_adapter")
        ):
            raise SonantError(
                f"{HUB_PREFIX}{name} is not a CTC model that sonant can open. Name one that was "
                f"fine-tuned for CTC, of one of these families: {', '.join(get_args(Family))}."
            )
        family = config["model_type"]
        network = transformers.AutoModelForCTC.from_pretrained(
            name,
            config=transformers.AutoConfig.for_model(family, **shaping_keys(family, config)),
            **safely(),
        )
        tokenizer = transformers.Wav2Vec2CTCTokenizer.from_pretrained(name)
        return network, tokenizer, transformers.Wav2Vec2FeatureExtractor.from_pretrained(name)
