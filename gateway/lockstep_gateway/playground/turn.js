// Draws one turn: its message, its answer, and beside them whatever the reader must know about them.

import { byId, describe, setEnabled, setText } from "./dom.js";
import { generationFigures, scoreFigures } from "./figures.js";
import { isOutage } from "./server.js";
import { TokenText } from "./tokens.js";
import { describeChange } from "./verdicts.js";

export class TurnView {
  #mode;
  #turn;
  #inspector;
  #drawn = { answer: null, text: null };
  #longer = null; // The max_tokens that "Retry with N tokens" offers.

  // `actions` are retry(turn), lengthen(turn, maxTokens) and replay(turn).
  constructor(mode, turn, inspector, actions) {
    this.#mode = mode;
    this.#turn = turn;
    this.#inspector = inspector;
    this.element = byId("turn").content.firstElementChild.cloneNode(true);
    this.#part("said").textContent = turn.prompt;
    this.#part("retry").addEventListener("click", () => actions.retry(turn));
    this.#part("lengthen").addEventListener("click", () => actions.lengthen(turn, this.#longer));
    this.#part("replay").addEventListener("click", () => actions.replay(turn));
  }

  // `previous` is the last answer before this turn's, if there is one.
  render({ server, running, previous, isLast }) {
    const { answer, failure } = this.#turn;
    const mine = running?.turn === this.#turn ? running : null;
    const isAnswering = mine && !mine.isReplay;
    // A chat's later turns were answers to this one, so it has to stay as it is.
    const mayRetry = !isAnswering && (isLast || this.#mode !== "chat");
    this.element.setAttribute("aria-busy", Boolean(isAnswering));
    this.#part("said").hidden = this.#mode !== "chat" && Boolean(answer);
    this.#renderAnswer();

    const hasChanged = answer && previous && previous.fingerprint !== answer.fingerprint;
    setText(this.#part("change"), hasChanged ? `The server changed here: ${describeChange(previous, answer)}.` : "");
    const isOutdated = isLast && !mine && answer && server.state === "ready" && server.model !== answer.model;
    const verdict = mine?.isReplay ? replayProgress(mine, answer, server) : this.#turn.verdict;
    const saysSo = isOutdated && verdict?.kind !== "changed";
    setText(this.#part("outdated"), saysSo ? `The server has changed: ${describeChange(answer, server)}.` : "");
    setText(this.#part("verdict"), verdict?.words ?? "");
    this.#part("verdict").dataset.kind = verdict?.kind ?? "";

    const note = isAnswering ? waitingNote(mine, server) : this.#endingNote(server, mayRetry);
    this.#part("note").hidden = !note;
    this.#part("note").dataset.kind = note?.kind ?? "";
    setText(this.#part("words"), note?.words ?? "");
    setText(this.#part("detail"), note?.detail ?? "");

    this.#longer = note?.kind === "length" ? longerLimit(answer, server) : null;
    setText(this.#part("lengthen"), `Retry with ${this.#longer} tokens`);
    const isShown = {
      retry: mayRetry && failure,
      lengthen: mayRetry && this.#longer,
      replay: !isAnswering && this.#mode !== "score" && answer?.finishReason,
    };
    for (const [name, shown] of Object.entries(isShown)) {
      this.#part(name).hidden = !shown;
      setEnabled(this.#part(name), !running);
    }
  }

  // For a screen reader, once a request has ended.
  get summary() {
    const { answer } = this.#turn;
    const said = this.#mode === "score" ? "" : answer?.tokens.map((token) => token.text).join("");
    const figures = this.#mode === "score" && answer ? Object.entries(scoreFigures(answer)) : [];
    const facts = figures.filter(([, value]) => value !== null).map(([name, value]) => `${name} ${value}.`);
    return [this.#part("words").textContent, said, ...facts].filter(Boolean).join(" ");
  }

  #renderAnswer() {
    const { answer, prompt } = this.#turn;
    if (!answer) return;
    if (answer !== this.#drawn.answer) {
      const label = this.#mode === "score" ? "Scored text" : "Answer";
      const text = new TokenText(answer, label, this.#mode === "complete" ? prompt : "", this.#inspector);
      this.#drawn = { answer, text };
      this.#part("answer").replaceChildren(text.element);
    }
    this.#drawn.text.update();
    describe(this.#part("figures"), this.#mode === "score" ? scoreFigures(answer) : generationFigures(answer));
    this.#part("figures").title = `${answer.model}, fingerprint ${answer.fingerprint}`;
  }

  #endingNote(server, mayRetry) {
    const { answer, failure } = this.#turn;
    if (failure) {
      const words = [
        failure.words,
        answer && !answer.finishReason && "The answer is incomplete.",
        !answer && !mayRetry && "The model has not seen this message.",
        mayRetry && isOutage(failure) && server.state === "ready" && "The server is answering now.",
      ];
      return { ...failure, words: words.filter(Boolean).join(" ") };
    }
    if (this.#mode === "score" || answer?.finishReason !== "length") return null;
    const isFull = answer.model === server.model && answer.promptLength + answer.tokens.length >= server.contextLength;
    const words = isFull ? "Cut off: the model's context is full." : `Cut off at Max tokens (${answer.tokens.length}).`;
    return { kind: "length", words };
  }

  #part(name) {
    return this.element.querySelector(`.${name}`);
  }
}

const isDown = (server) => server.state === "unreachable" || server.state === "unavailable";
const STALLED = "The server has stopped answering. Waiting for it to come back…";

function waitingNote({ received }, server) {
  if (isDown(server)) return { kind: "waiting", words: STALLED };
  return received ? null : { kind: "waiting", words: "Waiting for the first token…" };
}

function replayProgress({ received }, answer, server) {
  return { kind: "waiting", words: isDown(server) ? STALLED : `Replaying: ${received} of ${answer.tokens.length} tokens` };
}

// Twice the tokens, or as many as the context has room for.
function longerLimit({ tokens, promptLength }, { contextLength }) {
  const limit = Math.min(2 * tokens.length, (contextLength ?? Infinity) - promptLength);
  return limit > tokens.length ? limit : null;
}
