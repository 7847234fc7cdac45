// The panel that shows one token. Pointing at a token previews it; a click or the keyboard selects it.
//
// A place is {answer, index, span, start, end}: a token, its span, and the range of tokens in that span.
// On a narrow screen the panel is there only while a token is selected. Fires "select".

import { button, byId, describe, element, percent } from "./dom.js";

export class Inspector extends EventTarget {
  #selected = null;

  constructor() {
    super();
    byId("close-inspector").addEventListener("click", () => {
      this.#selected?.span.focus({ preventScroll: true });
      this.close();
    });
  }

  preview(place) {
    this.#show(place);
  }

  endPreview() {
    if (this.#selected) this.#show(this.#selected);
  }

  select(place) {
    this.#setSelected(place);
    this.dispatchEvent(new Event("select"));
    place.span.scrollIntoView({ block: "nearest" });
  }

  close() {
    this.#setSelected(null);
  }

  #setSelected(place) {
    this.#selected?.span.classList.remove("selected");
    this.#selected = place;
    place?.span.classList.add("selected");
    byId("inspector").classList.toggle("open", Boolean(place));
    this.#show(place);
  }

  #show(place) {
    const token = place?.answer.tokens[place.index];
    byId("hint").hidden = Boolean(token);
    describe(byId("facts"), token ? facts(token) : {});
    byId("remark").textContent = token ? remark(token, place) : "";
    byId("parts").replaceChildren(...(token && place.end - place.start > 1 ? this.#partButtons(place) : []));
    const rows = token ? alternativeRows(token) : [];
    byId("alternatives").tBodies[0].replaceChildren(...rows);
    byId("alternatives").hidden = !rows.length;
  }

  #partButtons(place) {
    return place.answer.tokens.slice(place.start, place.end).map((_, part) => {
      const made = button(`${part + 1}`, () => {
        this.#setSelected({ ...place, index: place.start + part });
        byId("parts").children[part].focus();
      });
      made.setAttribute("aria-pressed", place.start + part === place.index);
      return made;
    });
  }
}

function facts(token) {
  const { id, offset, logprob, kept } = token;
  return {
    Token: spelled(token.name, token),
    Id: id,
    Offset: offset,
    Probability: logprob === null ? "none" : percent(Math.exp(logprob)),
    Logprob: logprob,
    "Kept guess": kept === undefined ? null : kept ? "yes" : "no",
  };
}

function remark(token, { answer, span, index, start, end }) {
  const isEndToken = answer.finishReason === "stop" && index === answer.tokens.length - 1;
  return [
    isEndToken && "The end token: the model chose to stop here.",
    !isEndToken && !token.name && `${token.special ? "A special token. It" : "This token"} adds no text.`,
    token.logprob === null && "The first token has no score, because nothing comes before it.",
    end - start > 1 && `Token ${index - start + 1} of the ${end - start} that make up “${span.textContent.trim()}”.`,
    token.alternatives === null && "The browser had no room to keep alternatives across the reload.",
  ]
    .filter(Boolean)
    .join(" ");
}

// Chat lists only the most likely tokens, which the chosen one may not be among.
function alternativeRows(token) {
  if (!token.alternatives?.length) return [];
  const best = token.alternatives.filter(([name]) => name !== token.name);
  const all = [[token.name, token.logprob], ...best].sort((a, b) => b[1] - a[1]);
  return all.map(([name, logprob]) => {
    const cells = [spelled(name, token), percent(Math.exp(logprob))].map((text) => element("td", "", text));
    const row = element("tr", name === token.name ? "chosen" : "", ...cells);
    row.style.setProperty("--share", `${100 * Math.exp(logprob)}%`);
    return row;
  });
}

function spelled(name, token) {
  if (!name) return token.special || "no text";
  if (/^(bytes:\\x|token_id:\d)/.test(name)) return name;
  // A lone accent would sit on the quotation mark, and a zero-width character would not show.
  const escape = (character) => `\\u{${character.codePointAt(0).toString(16)}}`;
  return JSON.stringify(name).replace(/(?<=^")\p{M}+|\p{Cf}/gu, (run) => [...run].map(escape).join(""));
}
