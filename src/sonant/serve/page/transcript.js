// A transcript's words, as buttons. Users' text is only ever set as text.

const SURE = 0.8;
const UNSURE = 0.5;
const MARGIN_SECONDS = 0.1;

export class Words {
  #words = [];
  #now;

  constructor(list, play) {
    Object.assign(this, { list, play });
    list.addEventListener("keydown", (event) => {
      const step = getComputedStyle(list).direction === "rtl" ? -1 : 1;
      const at = [...list.children].indexOf(event.target);
      const places = { ArrowRight: at + step, ArrowLeft: at - step, Home: 0, End: this.#words.length - 1 };
      if (!(event.key in places)) return;
      event.preventDefault();
      list.children[places[event.key]]?.focus();
    });
    list.addEventListener("focusin", ({ target }) => {
      for (const one of list.querySelectorAll("[tabindex='0']")) one.tabIndex = -1;
      target.tabIndex = 0; // So the whole transcript is one stop of the Tab key.
    });
  }

  show(words) {
    this.#words = words;
    this.list.replaceChildren(words.length ? "" : "No words were heard.");
    words.forEach(({ word, start, end, confidence }, at) => {
      const button = Object.assign(document.createElement("button"), {
        textContent: word,
        className: confidence >= SURE ? "" : confidence >= UNSURE ? "unsure" : "doubtful",
        title: `${start.toFixed(2)} s, ${Math.round(100 * confidence)}% sure`,
        tabIndex: at ? -1 : 0,
        onclick: () => this.play(Math.max(start - MARGIN_SECONDS, 0), end + MARGIN_SECONDS),
      });
      this.list.append(button, " ");
    });
  }

  mark(time) {
    const at = this.#words.findIndex(({ start, end }) => time !== null && start <= time && time < end);
    this.#now?.classList.remove("now");
    this.#now = this.list.children[at];
    this.#now?.classList.add("now");
  }
}
