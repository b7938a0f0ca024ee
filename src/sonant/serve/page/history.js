// The list of corrections. It polls the server while any of them is waiting or being learned.

import { call } from "./server.js";

const LABELS = { waiting: "Saved", learning: "Learning…", learned: "Learned", refused: "Not learned", undone: "Undone" };

function describe(correction) {
  const parts = [correction.name];
  if (correction.status === "refused") parts.push(correction.reason);
  if (correction.status !== "learned") return parts;
  const [before, after] = [correction.valid_wer_before, correction.valid_wer_after];
  parts.push(before === null ? "nothing to validate on" : `validation WER ${before.toFixed(1)}% → ${after.toFixed(1)}%`);
  return correction.is_right ? parts : [...parts, `still recognised as “${correction.heard_after}”`];
}

export class History {
  #rows = new Map();
  #learned;
  #timer;

  // `guarded` wraps an action so that its error is shown. `onSwap` is called when the model changes.
  constructor(list, template, guarded, onSwap) {
    Object.assign(this, { list, template, guarded, onSwap });
  }

  async refresh() {
    const pollAfter = (delay) => {
      clearTimeout(this.#timer);
      this.#timer = setTimeout(this.guarded(() => this.refresh(), false), delay);
    };
    const { data } = await call("GET", "corrections").catch((error) => {
      if (!error.status) pollAfter(3000); // The server may be restarting.
      throw error;
    });
    this.list.parentElement.hidden = !data.length;
    for (const correction of data) this.#show(correction);
    clearTimeout(this.#timer);
    if (data.some(({ status }) => status === "waiting" || status === "learning")) pollAfter(500);
    const before = this.#learned;
    this.#learned = data.filter(({ status }) => status === "learned").map(({ id }) => id).join();
    if (before !== undefined && before !== this.#learned) await this.onSwap();
  }

  #show(correction) {
    const row = this.#rows.get(correction.id) ?? this.#add(correction);
    if (row.className === correction.status) return;
    row.className = correction.status;
    row.querySelector(".detail").textContent = describe(correction).filter(Boolean).join(" · ");
    row.querySelector(".chip").textContent = LABELS[correction.status];
    row.querySelector("button").ariaDisabled = correction.status === "undone"; // Unlike `disabled`, this keeps the focus.
  }

  #add({ id, text }) {
    const row = this.template.content.firstElementChild.cloneNode(true);
    row.querySelector(".said").textContent = text;
    Object.assign(row.querySelector("button"), {
      ariaLabel: `Undo: ${text}`,
      onclick: this.guarded(() => call("DELETE", `corrections/${id}`).then(() => this.refresh())),
    });
    this.list.prepend(row);
    this.#rows.set(id, row);
    return row;
  }
}
