// Runs one request at a time, and writes what comes of it into its turn.
//
// A turn is {prompt, answer, failure, verdict}; the last three may be null.
// Fires "change" when a request starts or ends, and "progress" for each chunk.

import { readAnswer } from "./answer.js";
import { explain, failure } from "./failures.js";
import { requestFor } from "./requests.js";
import { compare, serverChanged } from "./verdicts.js";

export class Runner extends EventTarget {
  running = null; // {turn, isReplay, received, controller}
  #api;
  #server;

  constructor(api, server) {
    super();
    this.#api = api;
    this.#server = server;
  }

  // `why` is a kind of failure.
  stop(why = "stopped") {
    this.running?.controller.abort(why);
  }

  // An answer that the turn already has stays until the new one's first token.
  // Returns the error, if the server refused the request itself.
  answer(mode, turns, turn, settings) {
    return this.#run(turn, false, async (running, signal) => {
      // It is not shown while the request runs, but is what gets stored if the page goes away.
      turn.failure = failure("reloaded");
      try {
        for await (const answer of this.#read(mode, turns, turn, settings, {}, signal)) {
          Object.assign(turn, { answer, verdict: null });
          this.#progress(answer);
        }
        turn.failure = null;
      } catch (error) {
        turn.failure = signal.aborted ? failure(signal.reason) : explain(error, { midAnswer: running.received > 0 });
        if (!signal.aborted) this.#server.checkAfter(turn.failure);
        if (turn.failure.kind === "refused" && !running.received) return error;
      }
    });
  }

  // The same request with the seed that it was given, and no speculation.
  replay(mode, turns, turn) {
    const { answer } = turn;
    return this.#run(turn, true, async (running, signal) => {
      turn.verdict = null;
      try {
        let again;
        for await (again of this.#read(mode, turns, turn, answer.settings, { speculate: false }, signal)) {
          if (again.fingerprint !== answer.fingerprint) break;
          this.#progress(again);
        }
        turn.verdict = (again.fingerprint === answer.fingerprint ? compare : serverChanged)(answer, again);
      } catch (error) {
        if (signal.aborted) return;
        const { kind, words, detail } = explain(error, { midAnswer: running.received > 0 });
        const checked = this.#server.checkAfter({ kind, detail });
        // Another model may refuse what this one answered: it has no chat template, say.
        if (kind === "refused") await checked;
        turn.verdict =
          kind === "refused" && this.#server.model !== answer.model
            ? serverChanged(answer, this.#server)
            : { kind: "failed", words: `The replay did not finish. ${words} ${detail}`.trim() };
      }
    });
  }

  #read(mode, turns, turn, settings, extras, signal) {
    const request = requestFor(mode, turns.slice(0, turns.indexOf(turn)), turn.prompt, settings);
    Object.assign(request.body, extras);
    return readAnswer(this.#api, request, settings, signal);
  }

  #progress({ model, tokens }) {
    const server = this.#server;
    if (!this.running.received && (server.state !== "ready" || server.model !== model)) server.check();
    this.running.received = tokens.length;
    this.dispatchEvent(new Event("progress"));
  }

  async #run(turn, isReplay, work) {
    const running = (this.running = { turn, isReplay, received: 0, controller: new AbortController() });
    try {
      const done = work(running, running.controller.signal);
      this.dispatchEvent(new Event("change"));
      return await done;
    } finally {
      this.running = null;
      this.dispatchEvent(new Event("change"));
    }
  }
}
