import numpy as np
import pytest

from sonant.text.normalizer import TextPolicy
from sonant.text.phones import PhoneSettings, fold_timit
from sonant.text.tokenizer import TextProcessor

POLICY = TextPolicy()
TIMIT = (
    "aa ae ah ao aw ax ax-h axr ay b bcl ch d dcl dh dx eh el em en eng epi er ey f g gcl h# hh hv "
    "ih ix iy jh k kcl l m n ng nx ow oy p pau pcl q r s sh t tcl th uh uw ux v w y z zh"
).split()


def test_spellings_are_sampled_as_often_as_asked(tmp_path):
    (tmp_path / "lexicon").write_text("a AH\na EY\n")
    units = PhoneSettings(lexicon=str(tmp_path / "lexicon"), sample=0.5).learn(["a"], POLICY)
    drawn = units.sample_encoding("a " * 4000, np.random.default_rng(0))
    assert (units.encode("a"), np.mean(drawn)) == ([0], pytest.approx(0.25, abs=0.02))


def test_timits_61_phones_fold_to_39():
    assert (len(TIMIT), len(set(fold_timit(TIMIT)))) == (61, 39)
    assert fold_timit("h# pau ix q ih tcl t".split()) == ["h#", "ih", "h#", "t"]


@pytest.mark.parametrize(("fold", "size"), [(False, 61), (True, 39)])
def test_timit_is_scored_folded_however_it_is_trained(fold, size):
    units = PhoneSettings(fold=fold).learn([" ".join(TIMIT)], POLICY)
    spelling = TextProcessor(POLICY, units)
    assert len(units) == size
    assert spelling.reference("h# ax-h zh") == spelling.for_scoring("epi ah sh") == "h# ah sh"
    assert "q deleted" in units.scored_as
