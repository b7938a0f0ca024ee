// Runs on the audio thread, and hands on 16-bit samples in pieces of about 40 ms.

registerProcessor("capture", class extends AudioWorkletProcessor {
  held = [];

  process([[samples = []]]) {
    for (const one of samples) this.held.push(Math.max(-1, Math.min(1, one)) * 32767);
    if (this.held.length >= sampleRate / 25) this.port.postMessage(Int16Array.from(this.held.splice(0)));
    return true;
  }
});
