"""The parsers that `scripts.fuzz` can test.

To add one, write a function that returns a `Target` and mark it with `@target`. Import sonant
inside the function, so that the fuzzer can follow which of its branches an input reaches.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

FIXTURES = Path(__file__).parents[1] / "tests/fixtures"
TARGETS = {}


class Target(NamedTuple):
    """A parser, with the samples that the fuzzer starts from."""

    samples: list[dict[str, str | bytes]]
    """These are small valid inputs. Each gives the contents of one or more files by their names."""
    read: Callable[[Path], object]
    """This parses an input, given the path of its first file. The other files lie beside it."""


def target(function):
    """Register a function that returns a `Target`, under its name."""
    TARGETS[function.__name__] = function
    return function


@target
def arpa():
    from sonant.lm.arpa import read_arpa
    from sonant.lm.ngram import NgramModel

    def read(path):
        model = NgramModel.from_arrays(read_arpa(path).to_arrays())  # As the cache stores it.
        model.perplexity([model.words[3:9], ["a", "b", "new"]])

    sample = (
        "\\data\\\nngram 1=5\nngram 2=3\nngram 3=1\n\n"
        "\\1-grams:\n-2\t<unk>\n-99\t<s>\t-0.5\n-1\t</s>\n-0.5\ta\t-0.25\n-7.5e-1\tbé\t-0.125\n\n"
        "\\2-grams:\n-0.2\t<s> a\t-0.1\n-0.3\ta bé\n-0.4\tbé </s>\n\n"
        "\\3-grams:\n-0.05\t<s> a bé\n\n\\end\\\n"
    )
    return Target([{"lm": sample}, {"lm": sample.replace("<s> a bé", "bé a a")}], read)


@target
def kaldi():
    from sonant.corpus.reader import read_corpus

    segmented = {
        "wav.scp": "a a.wav\nb sph2pipe -f wav -p -c 2 b.sph |\nc sox c.wav -t wav - trim 1 2 |\n",
        "text": "a1 open the gate\nb1 shut it\nc1\n",
        "segments": "a1 a 0.5 1.5\nb1 b 0 -1 1\nc1 c 0 0.5\n",
        "utt2spk": "a1 ann\nb1 bo\nc1 bo\n",
        "spk2gender": "ann f\nbo m\n",
        "utt2split": "a1 train\n",
    }
    whole = {"wav.scp": "a flac -c -d -s a.flac |\nb wav.ark:12\n", "text": "a one\nb two\n"}
    features = {"feats.scp": "a feats.ark:2\nb feats.ark:90[0:9]\n", "text": "a one\nb two\n"}
    return Target([segmented, whole, features], lambda path: read_corpus(path.parent))


@target
def lexicon():
    from sonant.text.lexicon import read_lexicon
    from sonant.text.normalizer import TextPolicy

    def read(path):
        read_lexicon(path, TextPolicy(), bare_words=True)
        read_lexicon(path, TextPolicy())

    samples = [
        ";;; Comment\nA  AH0\nA(1)  EY1 # letter\nA.  EY1\n#HASH  HH\n<UNK> [<UNK>] SPN |\n",
        "Slovo\tVýslovnost\nčas\t0.99\t0.5\t1\t1.2\ttʃ a s\nnew york\t/n u j/\nœuf 1e-3 9 f\n",
        'sep=;\nTitle\nNo;Word;Weight;IPA (broad);Gloss\n1;gate;0,5;[g eɪ t];"a ""door"""\n',
        "gate,G,EY,T\nshut,SH,AH,T\n",
    ]
    return Target([{"lexicon": sample} for sample in samples], read)


@target
def model():
    """Fuzz a model file's header. Its checksum is recomputed, or nothing else would be reached."""
    from sonant.model.file_format import MODEL_FORMAT
    from sonant.model.io import read_model_info
    from sonant.recognition.recognizer import load

    paths = [FIXTURES / "run-v2/model.sonant", *sorted(FIXTURES.glob("*.sonant"))]
    stored = {path.stem: MODEL_FORMAT.read(path) for path in paths}

    def read(path):
        try:
            header = dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError, RecursionError):
            return load(path)
        MODEL_FORMAT.write(file := path.with_suffix(".sonant"), header, stored[path.stem][1])
        load(file)
        list(read_model_info(file).table_rows())

    samples = [{f"{name}.json": json.dumps(header)} for name, (header, _) in stored.items()]
    return Target(samples, read)


def _corpus_files(samples):
    """Return a target that reads each sample's first file as a corpus."""
    from sonant.corpus.options import Reading
    from sonant.corpus.reader import read_corpus

    def read(path):
        is_annotation = path.suffix in (".txt", ".cha", ".trs")
        return read_corpus(path, reading=Reading(tiers="*" if is_annotation else ()))

    return Target(samples, read)


@target
def audacity():
    labels = "0.500000\t2.000000\topen it\n\\\t100.0\t900.0\n3,0\t3,0\there\n4\t5.5\t\n"
    tracks = "1.0\t2.0\tkia ora\n3.0\t4.0\tāe\n1.0\t2.0\thello\n"
    return _corpus_files([{"a.txt": labels}, {"a labels.txt": tracks}])


@target
def timed_table():
    praat = "tmin\ttier\ttext\ttmax\n0.5\ttx\tkia ora\t2\n0.5\ten\thello\t2\n"
    typed = 'Start (ms),Duration (ms),Speaker,Text,Notes\n500,900,Kim,"yes, go",\n'
    return _corpus_files([{"a.txt": praat}, {"a.txt": typed}])


@target
def chat():
    sample = (
        "@UTF8\n@Begin\n@Participants:\tCHI Ana Target_Child, MOT Mother\n@Media:\ta, audio\n"
        "*CHI:\t<I want> [/] &-um ice+cream@c\n\t(be)cause no [x 3] . \x15500_2250\x15\n"
        "%eng:\tplease\n*MOT:\t+< wa:it \x153000_3500\x15 &=laughs (.) xxx [: go] +... "
        '\x15%snd:"a"_4000_5000\x15 [+ bch]\n*MOT:\t0 .\n@End\n'
    )
    return _corpus_files([{"a.cha": sample}])


@target
def transcriber():
    sample = (
        '<?xml version="1.0" encoding="UTF-8"?>\n<!DOCTYPE Trans SYSTEM "trans-14.dtd">\n'
        '<Trans audio_filename="a"><Speakers><Speaker id="s" name="Zoë"/></Speakers><Episode>'
        '<Section><Turn speaker="s t" startTime="0" endTime="4"><Sync time="0"/>go'
        '<Event desc="pi" extent="next"/><Sync time="2.5"/><Who nb="1"/>yes<Who nb="2"/>no</Turn>'
        '<Turn startTime="4" endTime="5">on</Turn></Section></Episode></Trans>\n'
    )
    return _corpus_files([{"a.trs": sample}])


@target
def label_studio():
    times, address = {"start": 0.5, "end": 2}, "/data/upload/1/1a2b3c4d-a.wav"
    results = [
        {"id": "r", "from_name": "who", "type": "labels", "value": times | {"labels": ["Speech"]}},
        {"id": "r", "from_name": "said", "type": "textarea", "value": times | {"text": ["go"]}},
        {"from_name": "topic", "type": "choices", "value": {"choices": ["farm"]}},
    ]
    annotation = {"result": results, "was_cancelled": False, "ground_truth": True, "updated_at": ""}
    full = {"id": 1, "annotations": [annotation, annotation], "data": {"audio": address}}
    clip = {"audio": "/data/local-files/?d=b.wav", "id": 1, "annotator": 1, "annotation_id": 1}
    regions = {"id": 2, "labels": [results[0]["value"]] * 2, "text": ["go", {"text": ["a", "b"]}]}
    exports = [[full], [clip | {"text": "go"}, clip | regions]]
    samples = [{"a.json": json.dumps(tasks), "a.wav": ""} for tasks in exports]
    table = 'annotation_id,annotator,audio,id,lead_time,text\n1,1,a.wav,1,2,"[""a"",""b""]"\n'
    return _corpus_files([*samples, {"a.csv": table, "a.wav": ""}])


@target
def tables():
    """Fuzz delimited text and JSON arrays, and the formats that are built on them."""
    samples = {
        "a.csv": 'My list\n\nfile,text,speaker,start,end\na.wav,"Yes, ""go""\non",kim,0.5,1:02\n',
        "b.csv": "sep=;\nDatei;Satz\na.wav;ja, gut\n;\nb.wav;nein\n",
        "c.tsv": 'client_id\tpath\tsentence\nc\ta.mp3\t"Wait\nd\tb.mp3\tgo"\n',
        "metadata.csv": "a.wav|Gate 2|Gate two\nb.wav|Shut it|Shut it\n",
        "a.json": '[{"audio_filepath": "a.wav", "offset": 1, "duration": 2, "text": "go"}, {}]',
        "ss-corpus-mi.tsv": "client_id\taudio_file\ttranscription\tsplit\nc\ta.mp3\tgo\t\nc\tb\n",
        "train.tsv": "7\ta.wav\tGo.\tgo\tg o |\t16000\tMALE\n",
        "utt_spk_text.tsv": "00ab\ts\tgo\n",
        "a.txt": '"#file:///a.wav -- offset: 0"\n\ntx\tKim\t00:00:01.000\t1.0\t00:00:02.500\t2.5\t'
        "00:00:01.500\t1.5\tgo\ta.eaf\n",
        "b.txt": "Begin Time - msec\tEnd Time - PAL\ttx\twd\tFile\n0\t00:00:01:05\tgo\tgo\ta.eaf\n",
    }
    return _corpus_files([{name: content} for name, content in samples.items()])


def _read_with_each_choice_of_tiers(path):
    from sonant.corpus.options import Reading
    from sonant.corpus.reader import read_corpus
    from sonant.utils.errors import SonantError

    (path.parent / "talk.wav").touch()
    read_corpus(path.parent, reading=Reading(tiers="*", channel="each"))
    with suppress(SonantError):  # It may ask for a tier.
        read_corpus(path.parent)


@target
def elan():
    from tests.corpus.annotating import annotation, eaf, element, link

    tiers = {"tx": [("open", 0, ("unaligned",)), ("it", ("unaligned",), 900), ("go", 800, 2000)]}
    links = [link("file:///C:/a%20b/talk.mp4", 250, "video/mp4", "../a b/talk.mp4"), "talk.wav"]
    fields = {"ANNOTATION_REF": "a3", "ANNOTATION_ID": "r1"}
    cells = annotation("REF_ANNOTATION", "g", **fields)
    fields |= {"ANNOTATION_ID": "r2", "PREVIOUS_ANNOTATION": "r1"}
    cells += annotation("REF_ANNOTATION", "o", **fields)
    parts = element("TIER", {"TIER_ID": "mb", "PARENT_REF": "tx"}, cells)
    samples = [
        {"talk.eaf": eaf(tiers, links, more=parts)},
        {"a.eaf": eaf(tiers), "b.eaf": eaf(tiers)},
    ]
    return Target(samples, _read_with_each_choice_of_tiers)


@target
def textgrid():
    from tests.corpus.annotating import textgrid

    tiers = {"words": [("", 0, 1), (r'\sw"', 1, 2), ("b", 2, 3)], "phones": [("B", 2, 3)]}
    samples = [{"talk.TextGrid": textgrid(tiers, long)} for long in (True, False)]
    return Target(samples, _read_with_each_choice_of_tiers)


@target
def subtitles_and_stm():
    srt = "1\n00:00:01,000 --> 00:00:02,000\n<i>go</i>\non\n\n2\n0:03,0 --> 0:04,0\n{\\an8}it\n"
    vtt = (
        "WEBVTT\n\nNOTE a\n\nc1\n00:01.000 --> 00:02.000 line:0\n<v Kim>a<00:01.500><c>&amp;</c>\n"
    )
    stm = ";; a\ntalk a s1 0 1.5 <o,f0> { go / @ } on\ntalk 2 s2 1 2 it\n"
    samples = [{"talk.en.srt": srt}, {"talk.vtt": vtt}, {"talk.stm": stm}]
    return Target(samples, _read_with_each_choice_of_tiers)


@target
def audio():
    """Fuzz the checks of an audio file's structure, and the decoders behind them."""
    import io

    import numpy as np
    import soundfile

    from sonant.audio.io import AudioSpan, measure_seconds, read_blocks

    def encoded(kind, subtype=None):
        soundfile.write(
            file := io.BytesIO(), np.sin(np.arange(9000) / 3), 8000, subtype, format=kind
        )
        return {"audio": file.getvalue()}

    def read(path):
        measure_seconds(AudioSpan.of(path))
        list(read_blocks(AudioSpan.of(path)))

    kinds = [("WAV", "ULAW"), ("NIST", "ULAW"), ("FLAC",), ("MP3",), ("OGG", "OPUS")]
    return Target([encoded(*kind) for kind in kinds], read)
