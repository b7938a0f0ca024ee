// Recording, as a WAV file.

const MOST_BYTES = 24 << 20; // The server takes 25 MB.

export class Recording {
  #pieces = [];
  #bytes = 0;

  static async start(onPiece) {
    if (!navigator.mediaDevices) {
      throw new Error("Browsers record only on localhost or over HTTPS. Choose a file instead.");
    }
    // These would make the audio unlike what the model was trained on.
    const audio = { echoCancellation: false, noiseSuppression: false, channelCount: 1 };
    const own = new Recording();
    own.input = await navigator.mediaDevices.getUserMedia({ audio }).catch((error) => {
      throw new Error(`The microphone cannot be used (${error.message}). Allow it, or choose a file.`);
    });
    own.context = new AudioContext();
    await own.context.audioWorklet.addModule("page/capture.js");
    const mono = { numberOfOutputs: 0, channelCount: 1, channelCountMode: "explicit" };
    const node = new AudioWorkletNode(own.context, "capture", mono);
    node.port.onmessage = ({ data }) => {
      own.#pieces.push(data);
      own.#bytes += data.byteLength;
      onPiece(data);
    };
    own.context.createMediaStreamSource(own.input).connect(node);
    return own;
  }

  get rate() {
    return this.context.sampleRate;
  }

  get seconds() {
    return this.#bytes / 2 / this.rate;
  }

  get isFull() {
    return this.#bytes >= MOST_BYTES;
  }

  stop() {
    for (const track of this.input.getTracks()) track.stop();
    this.context.close();
    const parts = [
      ...["RIFF", Uint32Array.of(36 + this.#bytes), "WAVEfmt ", Uint32Array.of(16)],
      ...[Uint16Array.of(1, 1), Uint32Array.of(this.rate, 2 * this.rate), Uint16Array.of(2, 16)],
      ...["data", Uint32Array.of(this.#bytes), ...this.#pieces],
    ];
    return new File(parts, "Recording.wav", { type: "audio/wav" });
  }
}
