// The list of corrections, which follows the server while any is being learned.

import { call } from "./server.js";

const LABELS = { waiting: "Saved", learning: "Learning…", learned: "Learned", refused: "Not learned", undone: "Undone" };

function detail(one) {
  const parts = [one.name];
  if (one.status === "refused") parts.push(one.reason);
  if (one.status !== "learned") return parts;
  const [before, after] = [one.valid_wer_before, one.valid_wer_after];
  parts.push(before === null ? "nothing to validate on" : `validation WER ${before.toFixed(1)}% → ${after.toFixed(1)}%`);
  return one.is_right ? parts : [...parts, `still heard as “${one.heard_after}”`];
}

export class History {
  #rows = new Map();
  #learned;
  #timer;

  // `guarded` wraps an action so that its error is shown. `onSwap` is told of a new model.
  constructor(list, template, guarded, onSwap) {
    Object.assign(this, { list, template, guarded, onSwap });
  }

  async refresh() {
    const again = (delay) => {
      clearTimeout(this.#timer);
      this.#timer = setTimeout(this.guarded(() => this.refresh(), false), delay);
    };
    const { data } = await call("GET", "corrections").catch((error) => {
      if (!error.status) again(3000); // The server may be starting again.
      throw error;
    });
    this.list.parentElement.hidden = !data.length;
    for (const one of data) this.#show(one);
    clearTimeout(this.#timer);
    if (data.some(({ status }) => status === "waiting" || status === "learning")) again(500);
    const before = this.#learned;
    this.#learned = data.filter(({ status }) => status === "learned").map(({ id }) => id).join();
    if (before !== undefined && before !== this.#learned) await this.onSwap();
  }

  #show(one) {
    const row = this.#rows.get(one.id) ?? this.#add(one);
    if (row.className === one.status) return;
    row.className = one.status;
    row.querySelector(".detail").textContent = detail(one).filter(Boolean).join(" · ");
    row.querySelector(".chip").textContent = LABELS[one.status];
    row.querySelector("button").ariaDisabled = one.status === "undone"; // It keeps the focus.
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
