// The waveform, and playing any part of it.

const BAR = 3; // Pixels, with its gap.
const RATE = 16000;

export class Player {
  #context;
  #buffer;
  #source;
  #origin = 0;
  #peaks = [];

  // `onTime` is given the place while it plays, and then null.
  constructor(canvas, onTime) {
    Object.assign(this, { canvas, onTime, time: 0 });
    new ResizeObserver(() => this.#measure()).observe(canvas);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.#draw());
    canvas.addEventListener("click", (event) => {
      this.play((event.offsetX / canvas.clientWidth) * this.#buffer.duration);
    });
  }

  // Null if this browser cannot play it.
  static async decode(file) {
    const context = new OfflineAudioContext(1, 1, RATE);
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
    const peaks = new Float32Array(Math.floor(this.canvas.clientWidth / BAR));
    for (let at = 0; at < samples.length; at++) {
      const bar = Math.floor((at * peaks.length) / samples.length);
      peaks[bar] = Math.max(peaks[bar], Math.abs(samples[at]));
    }
    const highest = Math.max(...peaks, 1e-4);
    this.#peaks = peaks.map((peak) => peak / highest);
    this.#draw();
  }

  #draw() {
    const { canvas } = this;
    const [pen, style, height] = [canvas.getContext("2d"), getComputedStyle(canvas), canvas.clientHeight];
    [canvas.width, canvas.height] = [canvas.clientWidth * devicePixelRatio, height * devicePixelRatio];
    pen.scale(devicePixelRatio, devicePixelRatio);
    const played = (this.time / (this.#buffer?.duration ?? 1)) * this.#peaks.length;
    this.#peaks.forEach((peak, bar) => {
      const size = Math.max(peak * height, 1);
      pen.fillStyle = bar < played ? style.borderTopColor : style.color;
      pen.fillRect(bar * BAR, (height - size) / 2, BAR - 1, size);
    });
  }
}
