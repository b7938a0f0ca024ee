// Shows a transcript's words as buttons that play them. Text is never inserted as HTML.

// The confidences below which a word is shaded.
const SURE = 0.8;
const UNSURE = 0.5;
const MARGIN_SECONDS = 0.1;

export class Words {
  #words = [];
  #current;

  constructor(list, play) {
    Object.assign(this, { list, play });
    list.addEventListener("keydown", (event) => {
      const step = getComputedStyle(list).direction === "rtl" ? -1 : 1;
      const index = [...list.children].indexOf(event.target);
      const targets = { ArrowRight: index + step, ArrowLeft: index - step, Home: 0, End: this.#words.length - 1 };
      if (!(event.key in targets)) return;
      event.preventDefault();
      list.children[targets[event.key]]?.focus();
    });
    list.addEventListener("focusin", ({ target }) => {
      for (const button of list.querySelectorAll("[tabindex='0']")) button.tabIndex = -1;
      target.tabIndex = 0; // This makes the whole transcript a single tab stop.
    });
  }

  show(words) {
    this.#words = words;
    this.list.replaceChildren(words.length ? "" : "No words were recognised.");
    words.forEach(({ word, start, end, confidence }, index) => {
      const button = Object.assign(document.createElement("button"), {
        textContent: word,
        className: confidence >= SURE ? "" : confidence >= UNSURE ? "unsure" : "doubtful",
        title: `${start.toFixed(2)} s, ${Math.round(100 * confidence)}% sure`,
        tabIndex: index ? -1 : 0,
        onclick: () => this.play(Math.max(start - MARGIN_SECONDS, 0), end + MARGIN_SECONDS),
      });
      this.list.append(button, " ");
    });
  }

  // Highlight the word that is spoken at `time`, or none if `time` is null.
  mark(time) {
    const index = this.#words.findIndex(({ start, end }) => time !== null && start <= time && time < end);
    this.#current?.classList.remove("now");
    this.#current = this.list.children[index];
    this.#current?.classList.add("now");
  }
}
