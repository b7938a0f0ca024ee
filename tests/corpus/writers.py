"""One small corpus, written in every format and with every habit. Each writer returns DATA."""

import csv
import io
import json
import tarfile
import unicodedata
from xml.sax.saxutils import escape

import numpy as np
import openpyxl
import pyarrow
import pyarrow.parquet
import soundfile

RATE = 16_000
NAMES = ["s1-1-0", "s1-1-1", "s2-1-0", "s2-1-1"]
TEXTS = ['Open the gate, "José"', "null", "007", "salt & pepper; nan"]
CLIPS = [
    np.random.default_rng(n).integers(-9000, 9000, RATE * (n + 2) // 2).astype("int16")
    for n in range(4)
]
ROWS = list(zip(NAMES, TEXTS, CLIPS, strict=True))
# In the long recording, each clip follows half a second of silence.
LONG = np.concatenate([part for clip in CLIPS for part in (np.zeros(RATE // 2, "int16"), clip)])
ENDS = np.cumsum([0.5 + len(clip) / RATE for clip in CLIPS]).tolist()
TIMED = [(n, t, end - len(c) / RATE, end) for (n, t, c), end in zip(ROWS, ENDS, strict=True)]
WRITERS = {}


def writer(function):
    WRITERS[function.__name__] = function
    return function


def encoded(samples, kind="WAV"):
    file = io.BytesIO()
    soundfile.write(file, samples, RATE, format=kind)
    return file.getvalue()


def put(path, content, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    content = content if isinstance(content, str | bytes) else "\n".join(content) + "\n"
    path.write_bytes(content.encode(encoding) if isinstance(content, str) else content)
    return path


def clips(folder, suffix=".wav", kind="WAV"):
    for name, _, clip in ROWS:
        put(folder / f"{name}{suffix}", encoded(clip, kind))


def long_recording(folder):
    put(folder / "talk.wav", encoded(LONG))


def table(rows, delimiter=",", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, **options).writerows(rows)
    return text.getvalue()


def listed(header=("file_name", "text")):
    return [header, *([f"{name}.wav", text] for name, text, _ in ROWS)]


HABITS = {
    "commas": lambda: table(listed()),
    "semicolons": lambda: table(listed(), ";"),
    "tabs": lambda: table(listed(), "\t"),
    "bars": lambda: table(listed(), "|"),
    "all_quoted": lambda: table(listed(), "\t", quoting=csv.QUOTE_ALL),
    "old_mac_lines": lambda: table(listed(), lineterminator="\r"),
    "utf8_mark": lambda: table(listed()).encode("utf-8-sig"),
    "utf16": lambda: table(listed(), "\t").encode("utf-16"),
    "empty_rows": lambda: table([[], *(x for row in listed() for x in (row, ["", ""], []))]),
    "title": lambda: table([["Audio", ""], ["Made in May, by us"], [], *listed()]),
    "separator_line": lambda: "sep=;\r\n" + table(listed(), ";"),
    "synonyms": lambda: table(listed((" Audio File", "TRANSCRIPTION "))),
    "foreign_header": lambda: table(listed(("Datei", "Satz")), ";"),
    "no_header": lambda: table(listed()[1:]),
    "text_first": lambda: table([row[::-1] for row in listed()]),
    "index_column": lambda: table([[n or "", *row] for n, row in enumerate(listed())]),
    "spare_columns": lambda: table([[*row, "", ""] for row in listed()]),
    "header_repeated": lambda: table([*listed()[:3], listed()[0], *listed()[3:]]),
    "ids_for_files": lambda: table([["id", "text"], *(row[:2] for row in ROWS)]),
}
for habit, make in HABITS.items():
    WRITERS[habit] = lambda root, make=make: clips(root) or put(root / "list.csv", make())


@writer
def windows_paths(root):
    clips(root / unicodedata.normalize("NFD", "mes données"))
    rows = [[f"mes données\\{name}.wav", text] for name, text, _ in ROWS]
    return put(root / "list.txt", table([["path", "sentence"], *rows])).parent


@writer
def decimal_commas(root):
    long_recording(root)
    rows = [["talk.wav", t, *(f"{x}".replace(".", ",") for x in times)] for _, t, *times in TIMED]
    return put(root / "list.csv", table([["File", "Text", "Start (s)", "End (s)"], *rows], ";"))


@writer
def workbook(root):
    clips(root)
    book = openpyxl.Workbook()
    for row in [["Our recordings"], [], *listed(("Recording", "Transcript"))]:
        book.active.append(row)
    book.active["B6"], book.active["B6"].number_format = 7, "000"
    book.save(root / "list.xlsx")
    return root


@writer
def coqui(root):
    clips(root / "clips")
    rows = [[f"clips/{name}.wav", 1, text] for name, text, _ in ROWS]
    return put(root / "train.csv", table([["wav_filename", "wav_filesize", "transcript"], *rows]))


@writer
def ljspeech(root):
    clips(root / "wavs")
    put(root / "metadata.csv", [f"{n}|{t.replace('gate', 'gate 2')}|{t}" for n, t, _ in ROWS])
    return root


@writer
def common_voice(root):
    clips(root / "clips", ".mp3")  # WAV by content.
    lines = ["client_id\tpath\tsentence\taccents", *(f"c\t{n}.mp3\t{t}\t" for n, t, _ in ROWS)]
    for name, split_lines in (("train", lines[:4]), ("test", lines[::4]), ("validated", lines)):
        put(root / f"{name}.tsv", split_lines)
    return root


@writer
def nemo(root):
    long_recording(root)
    rows = [
        {"audio_filepath": "talk.wav", "offset": start, "duration": end - start, "text": text}
        for _, text, start, end in TIMED
    ]
    return put(root / "manifest.json", map(json.dumps, rows))


@writer
def nemo_text_files(root):
    clips(root)
    rows = [
        {"audio_filename": f"{n}.wav", "duration": 0.1, "text_filepath": str(put(root / n, t))}
        for n, t, _ in ROWS
    ]
    return put(root / "all.json", json.dumps(rows, indent=2))


@writer
def audiofolder(root):
    for split, rows in (("train", listed()[1:4]), ("test", listed()[4:])):
        clips(root / split)
        put(
            root / split / "metadata.jsonl",
            [json.dumps({"file_name": f, "text": t}) for f, t in rows],
        )
    return root


@writer
def parquet(root):
    clips(root / "data")
    audio = [{"bytes": encoded(clip, "FLAC"), "path": f"{name}.flac"} for name, _, clip in ROWS]
    audio[1]["path"], audio[2] = None, {"bytes": None, "path": f"{NAMES[2]}.wav"}
    whole = pyarrow.table({"audio": audio, "sentence": TEXTS})
    for shard, part in enumerate((whole[:3], whole[3:])):
        path = root / f"data/train-0000{shard}-of-00002.parquet"
        pyarrow.parquet.write_table(part, path, row_group_size=2)
    return root


@writer
def wav2letter(root):
    clips(root)
    return put(root / "train.lst", [f"{n}\t{root}/{n}.wav 1840.5 {t}" for n, t, _ in ROWS])


@writer
def librispeech(root):
    clips(root / "LibriSpeech/dev/s/1", ".flac", "FLAC")
    put(root / "LibriSpeech/dev/s/1/s-1.trans.txt", [f"{n} {t}" for n, t, _ in ROWS])
    return root


@writer
def sphinx(root):
    clips(root / "wav/s", ".sph", "NIST")
    put(root / "etc/db_train.fileids", [f"s/{name}" for name in NAMES])
    put(root / "etc/db_train.transcription", [f"<s> {t} </s> ({n})" for n, t, _ in ROWS])
    return root


@writer
def timit(root):
    clips(root / "TRAIN/DR1/FABC0", ".WAV", "NIST")
    for name, text, clip in ROWS:
        put(root / f"TRAIN/DR1/FABC0/{name}.TXT", [f"0 {len(clip)} {text}"])
        put(root / f"TRAIN/DR1/FABC0/{name}.PHN", ["0 2400 h#", "2400 4000 ow"])
    return root


@writer
def kaldi_segments(root):
    put(root / "two.sph", encoded(np.stack([LONG[::-1], LONG], axis=1), "NIST"))
    put(root / "data/all/wav.scp", ["r /opt/sph2pipe -f wav -p -c 2 two.sph |"])
    put(root / "data/all/segments", [f"{n} r {start} {end}" for n, _, start, end in TIMED])
    put(root / "data/all/text", [f"{n} {t}" for n, t, _ in ROWS])
    return root / "data/all"


@writer
def kaldi_conversions(root):
    clips(root / "my audio")
    put(root / "all.ark", b"key " + encoded(CLIPS[3]) + b"next RIFF")
    ways = [
        "flac -c -d -s 'my audio/s1-1-0.wav' |",
        'sox "my audio/s1-1-1.wav" -t wav -r 16000 -b 16 - |',
        "ffmpeg -v 8 -i 'my audio/s2-1-0.wav' -ar 16000 -f wav - |",
        "all.ark:4",
    ]
    put(root / "wav.scp", [f"{name} {way}" for name, way in zip(NAMES, ways, strict=True)])
    put(root / "text", [f"{n} {t}" for n, t, _ in ROWS])
    return root


def shard(path, members, mode="w"):
    path.parent.mkdir(exist_ok=True)
    with tarfile.open(path, mode) as tar:
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return path


@writer
def webdataset(root):
    for number, (name, text, clip) in enumerate(ROWS):
        fields = json.dumps({"transcript": text, "tags": [1]}).encode()
        members = [(f"p/{name}.audio.FLAC", encoded(clip, "FLAC")), (f"p/{name}.json", fields)]
        shard(root / f"train-00{number}.tar", members)
    return root / "train-{000..003}.tar"


@writer
def wenet(root):
    members = [
        (f"v1.{name}.{suffix}", content)
        for name, text, clip in ROWS
        for suffix, content in (("txt", text.encode()), ("wav", encoded(clip)))
    ]
    return shard(root / "shards_000.tar.gz", members, "w:gz").parent


@writer
def same_name_transcripts(root):
    clips(root / "speaker")
    for number, (name, text, _) in enumerate(ROWS):
        put(root / f"speaker/{name}.{('txt', 'lab')[number % 2]}", text + "\r\n", "utf-16")
    put(root / "README.txt", "About the audio\nfile,text\nexample.wav,like this")
    return root


def clock(seconds, mark):
    return f"00:00:{seconds:06.3f}".replace(".", mark)


@writer
def srt(root):
    long_recording(root)
    cues = [
        f"{n}\r\n{clock(a, ',')} --> {clock(b, ',')} X1:4\r\n"
        f"<i>{text.replace(' ', chr(10), 1)}</i>\r\n"
        for n, (_, text, a, b) in enumerate(TIMED, start=1)
    ]
    return put(root / "talk.en.srt", cues).parent


@writer
def webvtt(root):
    long_recording(root)
    cues = [
        f"{name}\n{clock(a, '.')[3:]} --> {clock(b, '.')} align:start\n<v Kim>{escape(text)}</v>\n"
        for name, text, a, b in TIMED
    ]
    return put(root / "talk.vtt", ["WEBVTT\n", *cues[:2], "NOTE not\nspeech\n", *cues[2:]])


@writer
def stm(root):
    long_recording(root / "wav")
    lines = [f"talk A s {a} {b} <o,f0> {t.replace('null', '{ null / @ }')}" for _, t, a, b in TIMED]
    gap = "talk A gap 0 0.5 IGNORE_TIME_SEGMENT_IN_SCORING"
    return put(root / "stm/all.stm", [";; A comment", gap, *lines])


def textgrid_text(tiers, long=True):
    def line(key, value):
        value = '"' + value.replace('"', '""') + '"' if isinstance(value, str) else value
        return f"{key} = {value}" if long else f"{value}"

    lines = ['File type = "ooTextFile"', 'Object class = "TextGrid"', "", line("xmin", 0)]
    lines += [line("xmax", 9), "tiers? " * long + "<exists>", line("size", len(tiers))]
    for number, (name, intervals) in enumerate(tiers.items(), start=1):
        lines += [f"item [{number}]:"] * long + [line("class", "IntervalTier"), line("name", name)]
        lines += [line("xmin", 0), line("xmax", 9), line("intervals: size", len(intervals))]
        for number, (text, start, end) in enumerate(intervals, start=1):
            lines += [f"intervals [{number}]:"] * long
            lines += [line("xmin", start), line("xmax", end), line("text", text)]
    return lines


TIERS = {"speech": [("", 0, 0.5), *(row[1:] for row in TIMED)]}


@writer
def textgrid_long(root):
    long_recording(root)
    return put(root / "talk.TextGrid", textgrid_text(TIERS), "utf-16")


@writer
def textgrid_short(root):
    long_recording(root)
    return put(root / "talk.TextGrid", textgrid_text(TIERS, long=False)).parent


def elan_text(more_tiers=""):
    slots = "".join(
        f'<TIME_SLOT TIME_SLOT_ID="{name}{side}" TIME_VALUE="{round(1000 * time) - 250}"/>'
        for name, _, *times in TIMED
        for side, time in zip("ab", times, strict=True)
    )
    annotations = "".join(
        f'<ANNOTATION><ALIGNABLE_ANNOTATION ANNOTATION_ID="{n}" TIME_SLOT_REF1="{n}a" '
        f'TIME_SLOT_REF2="{n}b"><ANNOTATION_VALUE>{escape(text)}</ANNOTATION_VALUE>'
        "</ALIGNABLE_ANNOTATION></ANNOTATION>"
        for n, text, _ in ROWS
    )
    return (
        '<?xml version="1.0" encoding="UTF-8"?>\n<ANNOTATION_DOCUMENT><HEADER><MEDIA_DESCRIPTOR '
        'MEDIA_URL="file:///C:/gone/talk.wav" RELATIVE_MEDIA_URL="./my%20media/talk.wav" '
        f'TIME_ORIGIN="250"/></HEADER><TIME_ORDER>{slots}</TIME_ORDER>'
        f'<TIER TIER_ID="tx" PARTICIPANT="P1">{annotations}</TIER>'
        f"{more_tiers}</ANNOTATION_DOCUMENT>"
    )


@writer
def elan(root):
    long_recording(root / "my media")
    return put(root / "session.eaf", elan_text()).parent
