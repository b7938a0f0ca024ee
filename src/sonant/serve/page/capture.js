// An audio worklet that posts the microphone's samples as 16-bit chunks of about 40 ms.

registerProcessor("capture", class extends AudioWorkletProcessor {
  buffer = [];

  process([[samples = []]]) {
    for (const sample of samples) this.buffer.push(Math.max(-1, Math.min(1, sample)) * 32767);
    if (this.buffer.length >= sampleRate / 25) this.port.postMessage(Int16Array.from(this.buffer.splice(0)));
    return true;
  }
});
