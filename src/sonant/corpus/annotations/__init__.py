"""Annotation files, which time the speech in a longer recording.

`readers` detects a file's format and parses it into the tiers and segments of `tiers`. `media`
finds the recording, `to_utterances` cuts it up, and `writers` writes such files. The formats are
ELAN, Praat TextGrid, SRT, WebVTT, CHAT, STM, Transcriber, Audacity labels and tables of times.
`ctm` reads word and phone alignments.
"""
