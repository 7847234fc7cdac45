// Keeps the page's state across a reload, in this tab's sessionStorage. The API key is no part of it.
//
// What is stored is disposable. It has no version and is never migrated: whatever does not have
// today's shape is dropped.

const NAME = `lockstep-playground ${location.pathname}`;

const is = (type) => (value) => typeof value === type;
const [text, number] = [is("string"), is("number")];
const maybe = (check) => (value) => value == null || check(value);
const list = (check) => (value) => Array.isArray(value) && value.every(check);
const record = (checks) => (value) =>
  value instanceof Object && Object.entries(checks).every(([name, check]) => check(value[name]));

const isToken = record({
  id: number,
  name: text,
  text,
  offset: number,
  logprob: maybe(number),
  alternatives: maybe(list(record([text, number]))),
});
const isAnswer = record({
  settings: record({ seed: number, alternatives: number }),
  model: text,
  fingerprint: text,
  promptLength: number,
  tokens: list(isToken),
  content: text,
  finishReason: maybe(text),
  timed: record({ tokens: number, seconds: number }),
});
const isTurn = record({
  prompt: text,
  answer: maybe(isAnswer),
  failure: maybe(record({ kind: text, words: text, detail: text })),
  verdict: maybe(record({ kind: text, words: text })),
});
const isThread = record({ draft: text, turns: list(isTurn) });
const isState = record({
  mode: (mode) => ["chat", "complete", "score"].includes(mode),
  settings: record({ temperature: text, max_tokens: text, seed: text, alternatives: text }),
  threads: record({ chat: isThread, complete: isThread, score: isThread }),
});

export function load() {
  try {
    const state = JSON.parse(sessionStorage.getItem(NAME));
    if (isState(state)) return state;
  } catch {
    // It is not JSON, or the browser forbids storage.
  }
  const thread = () => ({ draft: "", turns: [] });
  return {
    mode: "chat",
    settings: { temperature: "0.8", max_tokens: "256", seed: "", alternatives: "5" },
    threads: { chat: thread(), complete: thread(), score: thread() },
  };
}

// Says whether a reload would keep the text. Tokens' alternatives are most of the size, so they go first.
export function save(state) {
  const withoutAlternatives = (name, value) => (name === "alternatives" && Array.isArray(value) ? null : value);
  for (const replacer of [null, withoutAlternatives]) {
    try {
      sessionStorage.removeItem(NAME); // So that a failure does not leave an older state to come back.
      sessionStorage.setItem(NAME, JSON.stringify(state, replacer));
      return true;
    } catch {
      // It is over the quota, or the browser forbids storage.
    }
  }
  return false;
}
