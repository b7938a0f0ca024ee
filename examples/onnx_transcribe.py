"""Transcribe with an exported model of any kind, greedily, with only onnxruntime and numpy.

python onnx_transcribe.py model.onnx speech.wav
"""

import json
import sys
import wave
from pathlib import Path

import numpy as np
import onnxruntime


class Recognizer:
    """Runs an exported model's graphs, and decodes their outputs greedily.

    `about` holds the metadata that the export stored, such as the kind of head and its tokens.
    """

    def __init__(self, path, options=None):
        main = onnxruntime.InferenceSession(path, options)
        self.about = {k: json.loads(v) for k, v in main.get_modelmeta().custom_metadata_map.items()}
        self.graphs = {"main": main}
        for part, name in self.about["parts"].items():
            self.graphs[part] = onnxruntime.InferenceSession(Path(path).with_name(name), options)

    def run(self, part, **inputs):
        """Run one of the graphs, and return its outputs by name."""
        names = [output.name for output in self.graphs[part].get_outputs()]
        return dict(zip(names, self.graphs[part].run(names, inputs), strict=True))

    def __call__(self, samples):
        """Transcribe float32 samples, which range from -1 to 1 and are at the model's rate."""
        encode = self.stream if "chunk_samples" in self.about else self.encode
        frames, outputs = encode(samples)
        ids = getattr(self, self.about["kind"])(frames, outputs)
        return " ".join("".join(self.about["units"][token] for token in ids).split())

    def encode(self, samples):
        """Run the main graph on a whole recording, and return its frames and all its outputs."""
        outputs = self.run("main", samples=samples[None], lengths=np.array([len(samples)]))
        return outputs.get("log_probs", outputs.get("encoded"))[0], outputs

    def stream(self, samples):
        """Run the main graph chunk by chunk, and return its frames and the last chunk's outputs."""
        state, frames = {}, []
        # The state starts as zeros, and is empty along any axis of variable size.
        for spec in self.graphs["main"].get_inputs()[1:]:
            shape = [size if isinstance(size, int) else 0 for size in spec.shape]
            state[spec.name] = np.zeros(shape, spec.type[7:-1].replace("float", "float32"))
        start, end = 0, self.about["first_samples"]
        while True:
            outputs = self.run("main", samples=samples[start:end], **state)
            frames.append(outputs.get("log_probs", outputs.get("encoded")))
            if not outputs["more"]:
                return np.concatenate(frames), outputs
            state, start, end = next_state(state, outputs), end, end + self.about["chunk_samples"]

    def ctc(self, log_probs, _):
        """Return the token ids on the best CTC path."""
        return [
            token
            for token in merge_repeats(log_probs.argmax(axis=1))
            if token != self.about["blank"]
        ]

    def asg(self, log_probs, outputs):
        """Return the token ids on ASG's Viterbi path, with its repetition labels expanded."""
        scores, backpointers = np.where(self.about["may_start"], log_probs[0], -np.inf), []
        for frame in log_probs[1:]:
            moved = scores + outputs["transitions"]
            scores, backpointers = frame + moved.max(axis=1), [moved.argmax(axis=1), *backpointers]
        path = [np.where(self.about["may_end"], scores, -np.inf).argmax()]
        for previous in backpointers:
            path.append(previous[path[-1]])
        ids, no_token = [], len(self.about["units"])
        last = no_token
        for state in merge_repeats(np.array(path[::-1])):
            unit, copies = self.about["state_units"][state], self.about["state_copies"][state]
            if copies:
                ids += [unit if unit >= 0 else last] * copies
                last = unit if unit >= 0 else no_token
        return [token for token in ids if token != no_token]

    def transducer(self, encoded, _):
        """Return the token ids from greedy RNN-T decoding."""
        ids, blank, state = [], self.about["blank"], self.run("start")
        step = self.run("decoder", tokens=np.array([blank]), **state)
        for frame in encoded:
            for _ in range(self.about["max_frame_tokens"]):
                joined = self.run("joiner", encoded=frame[None], predicted=step["predicted"])
                if (token := joined["log_probs"].argmax()) == blank:
                    break
                ids.append(token)
                step = self.run("decoder", tokens=np.array([token]), **next_state(state, step))
        return ids

    def attention(self, encoded, _):
        """Return the token ids from greedy decoding with the attention decoder."""
        ids = [end := self.about["end"]]
        state = self.run("start", encoded=encoded[None], frames=np.array([len(encoded)]))
        max_tokens = 10 + int(len(encoded) * self.about["frame_seconds"] * self.about["max_rate"])
        for _ in range(max_tokens):
            step = self.run("decoder", tokens=np.array(ids[-1:]), **state)
            if (token := step["log_probs"].argmax()) == end:
                break
            ids, state = [*ids, token], next_state(state, step)
        return ids[:0:-1] if self.about["backward"] else ids[1:]


def next_state(state, outputs):
    """Return the next state, in which each output called `next_NAME` replaces `NAME`."""
    return {name: outputs.get(f"next_{name}", value) for name, value in state.items()}


def merge_repeats(path):
    """Collapse each run of equal ids to a single id."""
    return path[np.diff(path, prepend=-1) != 0]


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    recognizer = Recognizer(sys.argv[1])
    rate, channels = recognizer.about["sample_rate"], recognizer.about["channels"]
    try:
        with wave.open(sys.argv[2]) as file:
            if file.getparams()[:3] != (channels, 2, rate) or not file.getnframes():
                raise wave.Error
            samples = np.frombuffer(file.readframes(-1), "<i2") / np.float32(32768)
    except (wave.Error, EOFError, OSError):
        sys.exit(f"Give it a 16-bit WAV file at {rate} Hz, with {channels} channel(s).")
    print(recognizer(samples.reshape(-1, channels) if channels > 1 else samples))
