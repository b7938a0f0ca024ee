"""Run `mfa`, with a fault in its decoding graph mended. MFA's own Python must run this file.

In MFA 3.3.9, the lexicon has no arc for the symbol that marks the LM's back-off. So its decoder
can write only the word pairs that the LM lists, which makes its WER far higher than Kaldi's.
"""

import pywrapfst
from kalpy.fstext.lexicon import LexiconCompiler
from montreal_forced_aligner.command_line.mfa import mfa_cli

create_fsts = LexiconCompiler.create_fsts


def create_fsts_with_backoff(self, *args, **kwargs):
    """Add a loop for that symbol wherever a word can begin, as Kaldi's `fstaddselfloops` does."""
    create_fsts(self, *args, **kwargs)
    phone, word = self.phone_table.find("#0"), self.word_table.find("#0")
    for state in (self.non_silence_state, self.silence_state) if self.disambiguation else ():
        if all(arc.olabel != word for arc in self._fst.arcs(state)):
            self._fst.add_arc(state, pywrapfst.Arc(phone, word, 0, state))
    self._fst.arcsort("olabel")


LexiconCompiler.create_fsts = create_fsts_with_backoff
if __name__ == "__main__":
    mfa_cli()
