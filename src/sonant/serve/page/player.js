// Draws a recording's waveform, and plays any part of it.

const BAR_WIDTH = 3; // The width of a bar in pixels, including its gap.
const SAMPLE_RATE = 16000;

export class Player {
  #context;
  #buffer;
  #source;
  #origin = 0;
  #peaks = [];

  // `onTime` is called with the position in seconds while it plays, and with null when it stops.
  constructor(canvas, onTime) {
    Object.assign(this, { canvas, onTime, time: 0 });
    new ResizeObserver(() => this.#measure()).observe(canvas);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.#draw());
    canvas.addEventListener("click", (event) => {
      this.play((event.offsetX / canvas.clientWidth) * this.#buffer.duration);
    });
  }

  // Decode a file to an AudioBuffer, or to null if this browser cannot play it.
  static async decode(file) {
    const context = new OfflineAudioContext(1, 1, SAMPLE_RATE);
    return context.decodeAudioData(await file.arrayBuffer()).catch(() => null);
  }

  show(buffer) {
    this.stop();
    [this.#buffer, this.time] = [buffer, 0];
    this.#measure();
  }

  get isPlaying() {
    return Boolean(this.#source);
  }

  play(start = this.time, end = this.#buffer?.duration) {
    if (!this.#buffer) return;
    this.stop();
    this.#context ??= new AudioContext();
    const source = (this.#source = new AudioBufferSourceNode(this.#context, { buffer: this.#buffer }));
    source.connect(this.#context.destination);
    source.start(0, start, Math.max(end - start, 0));
    source.onended = () => {
      this.time = end < this.#buffer.duration ? end : 0;
      this.stop();
    };
    this.#origin = this.#context.currentTime - start;
    const follow = () => {
      if (this.#source !== source) return;
      this.onTime((this.time = this.#context.currentTime - this.#origin));
      this.#draw();
      requestAnimationFrame(follow);
    };
    follow();
  }

  stop() {
    if (this.#source) this.#source.onended = null;
    this.#source?.stop();
    this.#source = null;
    this.onTime(null);
    this.#draw();
  }

  #measure() {
    const samples = this.#buffer?.getChannelData(0) ?? [];
    const peaks = new Float32Array(Math.floor(this.canvas.clientWidth / BAR_WIDTH));
    for (let i = 0; i < samples.length; i++) {
      const bar = Math.floor((i * peaks.length) / samples.length);
      peaks[bar] = Math.max(peaks[bar], Math.abs(samples[i]));
    }
    const highest = Math.max(...peaks, 1e-4);
    this.#peaks = peaks.map((peak) => peak / highest);
    this.#draw();
  }

  #draw() {
    const { canvas } = this;
    const [context, style, height] = [canvas.getContext("2d"), getComputedStyle(canvas), canvas.clientHeight];
    [canvas.width, canvas.height] = [canvas.clientWidth * devicePixelRatio, height * devicePixelRatio];
    context.scale(devicePixelRatio, devicePixelRatio);
    const played = (this.time / (this.#buffer?.duration ?? 1)) * this.#peaks.length;
    this.#peaks.forEach((peak, bar) => {
      const size = Math.max(peak * height, 1);
      context.fillStyle = bar < played ? style.borderTopColor : style.color;
      context.fillRect(bar * BAR_WIDTH, (height - size) / 2, BAR_WIDTH - 1, size);
    });
  }
}
