// A text drawn token by token. It is one stop for Tab; the arrow keys move within it.
//
// A span holds one token, or all the tokens that share a character as a reader sees it: the bytes
// of 東, the two halves of a flag, a letter and its accent.

import { element } from "./dom.js";

// The colour is at its strongest for a probability of 1 in 400.
const DEEPEST_LOGPROB = -6;
const STARTS_INSIDE_A_CHARACTER = /^bytes:\\x[89ab]/i;
const graphemes = new Intl.Segmenter();

export class TokenText {
  #answer;
  #inspector;
  #groups = []; // Each is {span, text, start, end}, for the tokens from start up to end.
  #groupOfSpan = new WeakMap();
  #current = 0; // The token that the keyboard is on.

  constructor(answer, label, prompt, inspector) {
    this.#answer = answer;
    this.#inspector = inspector;
    this.element = element("div", "text", element("span", "given", prompt));
    this.element.setAttribute("role", "group");
    this.element.setAttribute("aria-label", label);
    this.element.dir = "auto";
    this.#on("pointerover", (group) => inspector.preview(this.#place(group, group.start)));
    // A click on the token that already has the focus fires no focusin.
    for (const type of ["focusin", "click"]) {
      this.#on(type, (group) => this.#select(holds(group, this.#current) ? this.#current : group.start));
    }
    this.#on("keydown", (_, event) => this.#move(event));
    this.element.addEventListener("pointerleave", () => inspector.endPreview());
  }

  // Draws the tokens that the answer has gained.
  update() {
    const { tokens } = this.#answer;
    for (let i = this.#groups.at(-1)?.end ?? 0; i < tokens.length; i++) {
      let group = { text: tokens[i].text, start: i, end: i + 1 };
      // A code point's last byte joins its first, and only then may show that it is an accent.
      while (this.#groups.length && this.#continues(this.#groups.at(-1), group)) {
        const earlier = this.#groups.pop();
        group.span?.remove();
        group = Object.assign(earlier, { text: earlier.text + group.text, end: group.end });
      }
      this.#groups.push(group);
      this.#draw(group);
    }
  }

  #continues(earlier, later) {
    const { tokens } = this.#answer;
    const [before, after] = [tokens[later.start - 1].name, tokens[later.start].name];
    if (!before || !after) return false; // A token that adds no text stands alone, with a label.
    if (before.startsWith("bytes:\\x") && (!earlier.text || STARTS_INSIDE_A_CHARACTER.test(after))) return true;
    if (!earlier.text || !later.text) return false;
    return graphemes.segment(earlier.text + later.text).containing(earlier.text.length).index < earlier.text.length;
  }

  #draw(group) {
    if (!group.span) {
      group.span = this.element.appendChild(element("span", "token"));
      group.span.setAttribute("aria-describedby", "facts");
      this.#groupOfSpan.set(group.span, group);
    }
    const { span, text } = group;
    const tokens = this.#answer.tokens.slice(group.start, group.end);
    const logprob = tokens.reduce((sum, token) => sum + token.logprob, 0);
    span.textContent = text;
    span.tabIndex = holds(group, this.#current) ? 0 : -1;
    span.style.setProperty("--doubt", Math.min(1, Math.max(0, logprob / DEEPEST_LOGPROB)) ** 0.7);
    span.classList.toggle("kept", tokens.every((token) => token.kept));
    span.classList.toggle("unscored", tokens.some((token) => token.logprob === null));
    span.classList.toggle("break", /^[\r\n]+$/.test(text));
    if (!tokens[0].name) span.dataset.label = tokens[0].special || "no text";
  }

  #on(type, handle) {
    this.element.addEventListener(type, (event) => {
      const group = this.#groupOfSpan.get(event.target);
      if (group) handle(group, event);
    });
  }

  #groupOf(index) {
    return this.#groups.find((group) => holds(group, index));
  }

  #place({ span, start, end }, index) {
    return { answer: this.#answer, span, start, end, index };
  }

  #select(index) {
    const group = this.#groupOf(index);
    this.#groupOf(this.#current).span.tabIndex = -1;
    this.#current = index;
    group.span.tabIndex = 0;
    this.#inspector.select(this.#place(group, index));
  }

  #move(event) {
    const [at, last] = [this.#current, this.#groups.at(-1).end - 1];
    const to = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: last }[event.key];
    if (to === undefined || event.altKey || event.metaKey) return;
    event.preventDefault();
    if (to < 0 || to > last) return;
    this.#select(to);
    this.#groupOf(to).span.focus();
  }
}

const holds = ({ start, end }, index) => start <= index && index < end;
