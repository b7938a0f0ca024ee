// Records the microphone as a WAV file.

const MAX_BYTES = 24 << 20; // This stays under the server's limit of 25 MB.

export class Recording {
  #chunks = [];
  #bytes = 0;

  static async start(onChunk) {
    if (!navigator.mediaDevices) {
      throw new Error("Browsers record only on localhost or over HTTPS. Choose a file instead.");
    }
    // The browser's processing would make the audio unlike the model's training data.
    const audio = { echoCancellation: false, noiseSuppression: false, channelCount: 1 };
    const recording = new Recording();
    recording.input = await navigator.mediaDevices.getUserMedia({ audio }).catch((error) => {
      throw new Error(`The microphone cannot be used (${error.message}). Allow it, or choose a file.`);
    });
    recording.context = new AudioContext();
    await recording.context.audioWorklet.addModule("page/capture.js");
    const mono = { numberOfOutputs: 0, channelCount: 1, channelCountMode: "explicit" };
    const node = new AudioWorkletNode(recording.context, "capture", mono);
    node.port.onmessage = ({ data }) => {
      recording.#chunks.push(data);
      recording.#bytes += data.byteLength;
      onChunk(data);
    };
    recording.context.createMediaStreamSource(recording.input).connect(node);
    return recording;
  }

  get sampleRate() {
    return this.context.sampleRate;
  }

  get seconds() {
    return this.#bytes / 2 / this.sampleRate;
  }

  get isFull() {
    return this.#bytes >= MAX_BYTES;
  }

  stop() {
    for (const track of this.input.getTracks()) track.stop();
    this.context.close();
    const parts = [
      ...["RIFF", Uint32Array.of(36 + this.#bytes), "WAVEfmt ", Uint32Array.of(16)],
      ...[Uint16Array.of(1, 1), Uint32Array.of(this.sampleRate, 2 * this.sampleRate), Uint16Array.of(2, 16)],
      ...["data", Uint32Array.of(this.#bytes), ...this.#chunks],
    ];
    return new File(parts, "Recording.wav", { type: "audio/wav" });
  }
}
