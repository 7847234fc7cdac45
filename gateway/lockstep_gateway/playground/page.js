// What the controls do.

import { Answer } from "./answer.js";
import { Api, ApiError } from "./api.js";
import { byId, describe, element, percent } from "./dom.js";
import { TokenText, inspect } from "./tokens.js";

const WORDS = {
  chat: { label: "Message", button: "Send", example: "Why is the sky blue?" },
  complete: { label: "Text to continue", button: "Complete", example: "The sky is blue because" },
  score: { label: "Text to score", button: "Score", example: "Paste any text." },
};

const api = new Api();
const form = byId("ask");
const fields = form.elements;
let messages = [];
let finished = null; // The answer that Replay repeats.
let running = null; // Aborts the request under way.

// Runs one thing at a time, and shows how it fails.
async function act(action) {
  if (running) return;
  setRunning(new AbortController());
  byId("error").textContent = "";
  try {
    await action(running.signal);
  } catch (error) {
    if (error.name !== "AbortError") showError(error);
  } finally {
    setRunning(null);
  }
}

function setRunning(controller) {
  running = controller;
  if (!running && document.activeElement === byId("stop")) fields.prompt.focus();
  byId("stop").disabled = !running;
  byId("modes").disabled = Boolean(running);
  // Not `disabled`, which would take the keyboard's focus away.
  for (const id of ["send", "clear", "replay"]) byId(id).setAttribute("aria-disabled", Boolean(running));
}

function showError(error) {
  const isAnswer = error instanceof ApiError;
  byId("error").textContent = isAnswer ? error.message : `The request failed: ${error.message}`;
  if (error.status === 401) {
    if (!api.key) byId("error").textContent = "This server needs its API key.";
    byId("unlock").hidden = false;
    byId("key").focus();
  }
}

async function connect() {
  const [models, tokenizer] = await Promise.all([api.get("v1/models"), api.get("tokenizer_info")]);
  byId("model").textContent = models.data[0].id;
  byId("unlock").hidden = true;
  if (!tokenizer.chat_template) {
    form.querySelector("[value=chat]").disabled = true;
    fields.mode.value = "complete";
  }
  showMode();
  fields.prompt.focus();
}

function showMode() {
  const words = WORDS[fields.mode.value];
  byId("prompt-label").textContent = words.label;
  byId("send").textContent = words.button;
  fields.prompt.placeholder = words.example;
  for (const part of document.querySelectorAll(".generating")) {
    part.hidden = fields.mode.value === "score";
    if (part.control) part.control.disabled = part.hidden; // Else a hidden field could block the form.
  }
  clear();
}

function clear() {
  messages = [];
  byId("turns").replaceChildren();
  byId("result").hidden = byId("inspector").hidden = true;
}

function newAnswer(mode, prompt) {
  const number = (name) => (fields[name].value === "" ? null : fields[name].valueAsNumber);
  const logprobs = number("alternatives");
  if (mode === "score") return new Answer("v1/completions", { prompt, logprobs, echo: true, max_tokens: 0 });
  const sampling = { temperature: number("temperature"), max_tokens: number("max_tokens"), seed: number("seed") };
  if (mode === "complete") return new Answer("v1/completions", { ...sampling, prompt, logprobs });
  const asked = [...messages, { role: "user", content: prompt }];
  return new Answer("v1/chat/completions", { ...sampling, messages: asked, logprobs: true, top_logprobs: logprobs });
}

async function send(signal) {
  const mode = fields.mode.value;
  const prompt = fields.prompt.value;
  const answer = newAnswer(mode, prompt);
  let text = null; // Until the first token, a refusal leaves the page as it was.
  try {
    for await (const tokens of answer.read(api, signal)) {
      text ??= openTurn(mode, prompt);
      text.add(tokens);
      describe(byId("figures"), mode === "score" ? scores(answer) : speeds(answer));
    }
  } finally {
    if (text && mode === "chat") messages = [...answer.body.messages, { role: "assistant", content: answer.content }];
  }
  finished = answer;
  byId("replay").hidden = mode === "score";
}

function openTurn(mode, prompt) {
  const text = new TokenText(mode === "score" ? "Scored text" : "Answer", mode === "complete" ? prompt : "");
  if (mode === "chat") {
    byId("turns").append(element("p", "said", prompt), text.element);
    if (fields.prompt.value === prompt) fields.prompt.value = "";
  } else {
    byId("turns").replaceChildren(text.element);
  }
  byId("result").hidden = byId("inspector").hidden = false;
  byId("replay").hidden = true;
  showVerdict("");
  inspect(null);
  text.element.scrollIntoView({ block: "nearest" });
  return text;
}

function speeds({ tokens, tokensPerSecond, keptCount, seed }) {
  return {
    Tokens: tokens.length,
    "Tokens/s": tokensPerSecond?.toFixed(1),
    "Accepted guesses": `${keptCount} (${percent(keptCount / tokens.length)} of tokens)`,
    Seed: seed,
  };
}

function scores({ tokens }) {
  const scored = tokens.filter((token) => token.logprob !== null);
  const total = scored.reduce((sum, token) => sum + token.logprob, 0);
  return {
    Tokens: tokens.length,
    "Total logprob": total.toFixed(4),
    Perplexity: scored.length ? Math.exp(-total / scored.length).toFixed(2) : null,
  };
}

async function replay(signal) {
  const again = finished.replay();
  try {
    for await (const _ of again.read(api, signal)) {
      showVerdict(`Replaying: ${again.tokens.length} of ${finished.tokens.length} tokens`);
    }
  } finally {
    showVerdict("");
  }
  const at = finished.firstDifference(again);
  if (at >= 0) return showVerdict(`The replay differs at token ${at}.`, "differs");
  const bits = `All ${again.tokens.length} tokens and their logprobs match, bit for bit.`;
  showVerdict(`${bits} ${speedUp(finished, again)}`, "matches");
}

function speedUp({ tokensPerSecond: fast, keptCount }, { tokensPerSecond: plain }) {
  if (!keptCount) return "No guess was kept, so there is no speed-up to show.";
  if (!fast || !plain) return "The answer is too short to time.";
  return `Speculation was ${(fast / plain).toFixed(2)}× as fast: ${fast.toFixed(1)} against ${plain.toFixed(1)} tokens/s.`;
}

function showVerdict(words, className = "") {
  Object.assign(byId("verdict"), { textContent: words, className });
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  act(send);
});
form.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    form.requestSubmit();
  }
});
document.addEventListener("keydown", ({ key }) => key === "Escape" && running?.abort());
byId("modes").addEventListener("change", showMode);
byId("stop").addEventListener("click", () => running?.abort());
byId("clear").addEventListener("click", () => act(clear));
byId("replay").addEventListener("click", () => act(replay));
byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  api.key = byId("key").value;
  act(connect);
});
showMode();
act(connect);
