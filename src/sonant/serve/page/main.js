// The page's entry point, which connects its controls to the recorder, the player and the server.

import { History } from "./history.js";
import { Recording } from "./microphone.js";
import { Player } from "./player.js";
import { call, openStream, useKey } from "./server.js";
import { Words } from "./transcript.js";

const page = Object.fromEntries([...document.querySelectorAll("[id]")].map((element) => [element.id, element]));
const hint = page.status.textContent;
// `latestFile` is the last file that was submitted, and `shown` is the result on the page.
let model, latestFile, shown, recording, sendLive;
let lastRequestId = 0; // The response to any earlier request is ignored.

function showError(message) {
  Object.assign(page.problem, { textContent: message, hidden: !message });
}

// Wrap an event handler so that its error is shown on the page.
const guarded = (action, clearsError = true) => async (event) => {
  event?.preventDefault();
  if (clearsError) showError("");
  try {
    await action(event);
  } catch (error) {
    showError(error.message);
  }
};

const words = new Words(page.words, (start, end) => player.play(start, end));
const player = new Player(page.wave, (time) => {
  words.mark(time);
  page.play.textContent = time === null ? "Play" : "Pause";
});
const history = new History(page.corrections, page.correction, guarded, () => latestFile && transcribe(latestFile));

function describeLoss(spans) {
  const times = spans?.map(([start, end]) => `from ${start} s ${end > start ? `to ${end} s` : "on"}`);
  return times && `The file is damaged or cut short. Its audio ${times.join(", ")} is lost.`;
}

async function transcribe(file) {
  const requestId = ++lastRequestId;
  latestFile = file;
  const isNew = file !== shown?.file;
  page.status.textContent = "Transcribing…";
  try {
    const fields = { file, response_format: "sonant_json", punctuate: page.punctuate.checked };
    const result = await call("POST", "audio/transcriptions", fields);
    const buffer = isNew && (await Player.decode(file));
    if (requestId !== lastRequestId) return;
    const isEdited = !isNew && page.text.value !== shown.text;
    shown = { ...result, file, txt: `${result.text}\n` };
    page.result.hidden = false;
    page.name.textContent = file.name;
    if (!isEdited) page.text.value = result.text;
    if (isNew) {
      page.player.hidden = !buffer;
      player.show(buffer);
    }
    words.show(result.words);
    showAlternatives(result.alternatives);
  } catch (error) {
    if (requestId === lastRequestId) latestFile = shown?.file;
    throw error;
  } finally {
    if (requestId === lastRequestId) page.status.textContent = describeLoss(shown?.lost) ?? hint;
  }
}

function showAlternatives(texts) {
  page.others.hidden = !texts.length;
  page.alternatives.replaceChildren();
  for (const text of texts) {
    const option = document.createElement(model.learns ? "button" : "span");
    Object.assign(option, { textContent: text || "(nothing)", dir: "auto" });
    option.onclick = () => model.learns && Object.assign(page.text, { value: text }).focus();
    page.alternatives.appendChild(document.createElement("li")).append(option);
  }
}

function showLive(message) {
  if (message.type === "error") showError(message.error.message);
  if (message.type === "final") page.settled.append(` ${message.text}`);
  page.partial.textContent = message.type === "partial" ? message.text : "";
}

async function startRecording() {
  player.stop();
  page.settled.textContent = page.partial.textContent = "";
  recording = await Recording.start((chunk) => {
    if (!recording) return;
    sendLive?.(chunk);
    page.record.textContent = `Stop · ${Math.floor(recording.seconds)} s`;
    if (recording.isFull) page.record.click();
  });
  sendLive = model.streams ? openStream(recording.sampleRate, page.punctuate.checked, showLive) : null;
  page.status.textContent = "Recording…";
  page.live.hidden = !model.streams;
  page.record.classList.add("recording");
}

function stopRecording() {
  const file = recording.stop();
  sendLive?.("end");
  recording = null;
  page.record.textContent = "Record";
  page.record.classList.remove("recording");
  transcribe(file).catch((error) => showError(error.message)).finally(() => (page.live.hidden = !recording));
}

// Ignore presses of a button while its action runs. Unlike `disabled`, this keeps the focus on it.
const once = (button, action) => guarded(async () => {
  if (button.ariaDisabled === "true") return;
  button.ariaDisabled = true;
  try {
    await action();
  } finally {
    button.ariaDisabled = false;
  }
});

async function connect() {
  try {
    [model] = (await call("GET", "models")).data;
  } catch (error) {
    if (error.status !== 401) throw error;
    if (!page.unlock.hidden) showError("That is not the key.");
    page.unlock.hidden = false;
    return page.key.focus();
  }
  Object.assign(page.model, { textContent: model.id, hidden: false });
  [page.unlock.hidden, page.source.hidden, page.correct.hidden] = [true, false, !model.learns];
  page.punctuation.hidden = !model.can_punctuate;
  page.punctuate.checked = model.punctuates;
  if (model.learns) await history.refresh();
}

page.record.onclick = once(page.record, () => (recording ? stopRecording() : startRecording()));
page.choose.onclick = () => page.file.click();
page.file.onchange = guarded(() => {
  const [file] = page.file.files;
  page.file.value = "";
  return file && transcribe(file);
});
page.punctuate.onchange = () => guarded(() => latestFile && transcribe(latestFile))();
page.play.onclick = () => (player.isPlaying ? player.stop() : player.play());
page.unlock.onsubmit = guarded(() => {
  useKey(page.key.value.trim());
  return connect();
});
page.correct.onsubmit = once(page.teach, async () => {
  await call("POST", "corrections", { file: shown.file, text: page.text.value });
  await history.refresh();
});
page.text.onkeydown = (event) => {
  if (event.key !== "Enter" || event.isComposing) return;
  event.preventDefault();
  page.correct.requestSubmit();
};
for (const button of document.querySelectorAll("[data-save]")) {
  button.onclick = () => {
    const href = URL.createObjectURL(new Blob([shown[button.dataset.save]]));
    const download = `${shown.file.name.replace(/\.[^.]*$/, "")}.${button.dataset.save}`;
    Object.assign(document.createElement("a"), { href, download }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  };
}
document.ondragover = (event) => {
  event.preventDefault();
  document.body.classList.add("dragging");
};
document.ondragleave = () => document.body.classList.remove("dragging");
document.ondrop = guarded(({ dataTransfer: { files: [file] } }) => {
  document.body.classList.remove("dragging");
  return model && file && transcribe(file);
});
guarded(connect)();
