// Watches the server: whether it answers, and which model it runs. Fires "change" when either does.

import { explain } from "./failures.js";

const SECONDS_BETWEEN_CHECKS = { ready: 5, locked: 5, unreachable: 1, unavailable: 1 };
const SECONDS_TO_ANSWER = 10;
const STATE_AFTER_OUTAGE = { unreachable: "unreachable", lost: "unreachable", unavailable: "unavailable" };

export const isOutage = (failure) => failure.kind in STATE_AFTER_OUTAGE;

export class Server extends EventTarget {
  state = "connecting"; // Then one of the states above.
  detail = ""; // What an unavailable server says of itself.
  // These three are the last that were seen, so they outlast an outage.
  model = null;
  contextLength = null;
  canChat = true;
  #api;
  #timer;
  #latest;

  constructor(api) {
    super();
    this.#api = api;
    document.addEventListener("visibilitychange", () => document.hidden || this.check());
  }

  // Asks now, and from then on at intervals while the tab is visible.
  check() {
    clearTimeout(this.#timer);
    const check = this.#ask().then((found) => {
      if (this.#latest !== check) return this.#latest; // A newer check may have had a newer key.
      this.#timer = setTimeout(() => document.hidden || this.check(), 1000 * SECONDS_BETWEEN_CHECKS[found.state]);
      this.#update(found);
    });
    return (this.#latest = check);
  }

  // A request's failure is newer than the last check, so it is believed until the next.
  checkAfter(failure) {
    if (isOutage(failure)) this.#update({ state: STATE_AFTER_OUTAGE[failure.kind], detail: failure.detail });
    return this.check();
  }

  #update(found) {
    if (Object.entries(found).every(([name, value]) => this[name] === value)) return;
    Object.assign(this, found);
    this.dispatchEvent(new Event("change"));
  }

  async #ask() {
    const signal = AbortSignal.timeout(1000 * SECONDS_TO_ANSWER);
    try {
      const [{ id, max_model_len }] = (await this.#api.json("v1/models", { signal })).data;
      const { chat_template } = await this.#api.json("tokenizer_info", { signal });
      return { state: "ready", detail: "", model: id, contextLength: max_model_len, canChat: Boolean(chat_template) };
    } catch (error) {
      const { kind, detail } = explain(error);
      return { state: kind === "key" ? "locked" : (STATE_AFTER_OUTAGE[kind] ?? "unavailable"), detail };
    }
  }
}
