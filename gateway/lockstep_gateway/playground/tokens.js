// A text drawn token by token, and the inspector that shows one of them.

import { byId, describe, element, percent } from "./dom.js";

// The colour is at its strongest for a probability of 1 in 400.
const DEEPEST_LOGPROB = -6;

// The text is one stop for Tab; the arrow keys move within it.
export class TokenText {
  #spans = [];
  #tokens = new Map();
  #current = 0;

  constructor(label, prompt = "") {
    this.element = element("div", "text", element("span", "said", prompt));
    this.element.setAttribute("role", "group");
    this.element.setAttribute("aria-label", label);
    this.element.addEventListener("pointerover", ({ target }) => this.#inspect(target));
    this.element.addEventListener("focusin", ({ target }) => this.#focused(target));
    this.element.addEventListener("keydown", (event) => this.#move(event));
  }

  add(tokens) {
    for (const token of tokens) {
      const span = element("span", "token");
      span.textContent = token.text;
      span.classList.toggle("kept", Boolean(token.kept));
      span.classList.toggle("break", /^[\r\n]+$/.test(token.text));
      span.style.setProperty("--doubt", Math.min(1, token.logprob / DEEPEST_LOGPROB) ** 0.7);
      span.tabIndex = this.#spans.length ? -1 : 0;
      span.setAttribute("aria-describedby", "facts");
      this.#spans.push(span);
      this.#tokens.set(span, token);
      this.element.append(span);
    }
  }

  #focused(span) {
    this.#spans[this.#current].tabIndex = -1;
    this.#current = this.#spans.indexOf(span);
    span.tabIndex = 0;
    this.#inspect(span);
  }

  #move(event) {
    const at = this.#current;
    const to = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: this.#spans.length - 1 }[event.key];
    if (to === undefined || event.altKey || event.metaKey) return;
    event.preventDefault();
    this.#spans[to]?.focus();
  }

  #inspect(span) {
    if (this.#tokens.has(span)) inspect(this.#tokens.get(span));
  }
}

// With no token, the inspector goes back to its hint.
export function inspect(token) {
  byId("hint").hidden = Boolean(token);
  describe(byId("facts"), token ? facts(token) : {});
  const rows = token?.alternatives.map((it) => alternativeRow(...it, token)) ?? [];
  byId("alternatives").tBodies[0].replaceChildren(...rows);
  byId("alternatives").hidden = !rows.length;
}

function facts({ name, id, offset, logprob, kept }) {
  return {
    Token: quoted(name),
    Id: id,
    Offset: offset,
    Probability: logprob === null ? "none: nothing predicts it" : percent(Math.exp(logprob)),
    Logprob: logprob,
    "Kept guess": kept === undefined ? null : kept ? "yes" : "no",
  };
}

function alternativeRow(name, logprob, token) {
  const share = element("td", "", percent(Math.exp(logprob)));
  share.style.setProperty("--share", `${100 * Math.exp(logprob)}%`);
  return element("tr", name === token.name ? "chosen" : "", element("td", "", quoted(name)), share);
}

function quoted(name) {
  return /^(bytes:\\x|token_id:\d)/.test(name) ? name : JSON.stringify(name);
}
