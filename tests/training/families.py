"""A tiny recipe of each family, with nothing in it that draws by worker, as dropout does."""

from tests.helpers import ROOT

_STILL = {"model.encoder.dropout": 0, "batch.seconds": 6, "model.encoder.width": 16}
_DECODER = {"model.heads.attention": {"decoder": {"width": 16, "dropout": 0}, "max_rate": 8}}
_EXAMPLES = ROOT / "examples/attention"
FAMILIES = {
    "ctc": ({}, {"accumulate": 2, "freeze": ["encoder.layer1"]}),
    "conformer": ({"preset": "conformer"}, {}),
    "wav2letter": ({"preset": "wav2letter"}, {}),
    "hybrid": ({"preset": "hybrid"}, _DECODER),
    "las": ({"preset": "las"}, _DECODER),
    "mbr": ({"preset": "hybrid"}, _DECODER | {"objectives.risk": "mbr", "losses.risk": 1}),
    "task-order": ({"config": _EXAMPLES / "task-order.yaml"}, _DECODER),
    "discourse": ({"config": _EXAMPLES / "discourse.yaml"}, _DECODER),
    "transducer": ({"preset": "transducer"}, {"model.heads.transducer.decoder.dropout": 0}),
    "streaming": ({"preset": "streaming"}, {}),
    "mocha": ({"preset": "mocha"}, _DECODER | {"model.heads.attention.decoder.attention.noise": 0}),
    "joint-cpc": ({"preset": "joint-cpc"}, {}),
    "adversarial": (
        {"preset": "accent-adversarial", "group_by": "speaker"},
        {"batch.per_group": 2},
    ),
    "maml": ({"preset": "accent-maml", "group_by": "speaker"}, {"batch.per_group": 2}),
}


def family(name, corpus):
    """The settings and the options for `helpers.train`."""
    options, settings = FAMILIES[name]
    more = {"extra_data": {"unlabelled": corpus}} if name == "joint-cpc" else {}
    return _STILL | {"lm.enabled": False} | settings, options | more
