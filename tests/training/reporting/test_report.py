import base64
import re
from html.parser import HTMLParser

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.helpers import make_corpus, train, write_table


class Tags(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags = []
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))


def test_the_report_is_self_contained_and_users_text_stays_text(tmp_path):
    rows = make_corpus(tmp_path / "data", 6)
    rows = [
        row | {"id": f'"><script>{n}</script>', "text": "$\\x$ <b c> 語"}
        for n, row in enumerate(rows)
    ]
    write_table(tmp_path / "data/metadata.csv", rows)
    settings = {"model.text.punctuation": "keep", "model.heads.ctc.units": "word"}
    settings["lm.enabled"] = False  # It would know the one sentence, and leave no error to show.
    page = train(tmp_path / "data", tmp_path / "run", settings, updates=8).report_path.read_text()
    tags = Tags(page).tags
    assert not {"script", "link", "a"} & {tag for tag, _ in tags}
    assert "&lt;script&gt;" in page
    assert re.search("<del>.*(&lt;b|語)", page)
    images = {attrs["alt"]: attrs["src"] for tag, attrs in tags if tag == "img"}
    assert {"Error rate (%)", "Loss", "Learning rate", "Gradient norm"} < {
        alt.removesuffix(" against updates") for alt in images
    }
    assert all(source.startswith("data:image/svg+xml") for source in images.values())
    posteriors = next(source for alt, source in images.items() if alt.startswith("CTC posteriors"))
    assert b"(blank)" in base64.b64decode(posteriors.partition(",")[2])


def test_attention_is_drawn_in_the_report_and_for_tensorboard(corpus, tmp_path):
    settings = {"watch.trackers": ["tensorboard"], "validation.max_utterances": 2}
    run = train(corpus, tmp_path, settings, preset="hybrid", updates=2)
    images = {attrs["alt"] for tag, attrs in Tags(run.report_path.read_text()).tags if tag == "img"}
    assert {"Attention", "CTC posteriors"} < {alt.partition(" of ")[0] for alt in images}
    [image] = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Images("valid/attention")
    assert (image.step, image.width) == (2, 940)
