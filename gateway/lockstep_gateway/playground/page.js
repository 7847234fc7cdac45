// What the controls do. The state is plain data (see storage.js), and `render` draws the page from it.

import { Api } from "./api.js";
import { Composer } from "./composer.js";
import { byId, setEnabled } from "./dom.js";
import { Follower } from "./follower.js";
import { Inspector } from "./inspector.js";
import { Runner } from "./runner.js";
import { Server } from "./server.js";
import { renderStatus } from "./status.js";
import { load, save } from "./storage.js";
import { Transcript } from "./transcript.js";
import { askForKeyWhenLocked } from "./unlock.js";

const state = load();
const api = new Api();
const server = new Server(api);
const runner = new Runner(api, server);
const inspector = new Inspector();
const transcript = new Transcript(inspector, { retry, lengthen, replay });
const follower = new Follower(byId("scroller"), byId("turns"), byId("latest"));
const composer = new Composer(state, send);
const cleared = new Map(); // Each mode's turns before Clear, for Undo.
let isSaved = true;

const thread = () => state.threads[state.mode];
const maySend = () => !runner.running && (server.canChat || state.mode !== "chat");

function render() {
  const { mode } = state;
  const { turns } = thread();
  document.body.dataset.mode = mode;
  byId("modes").querySelector(`[value=${mode}]`).checked = true;
  byId("welcome").hidden = turns.length > 0;
  byId("undo").hidden = !cleared.has(mode);
  setEnabled(byId("send"), maySend());
  setEnabled(byId("stop"), runner.running);
  setEnabled(byId("clear"), !runner.running && turns.length);
  composer.render();
  transcript.render(mode, turns, { server, running: runner.running });
  renderStatus(server, { mode, isSaved });
}

function commit() {
  isSaved = save(state);
  render();
}

// Shows another list of turns, from its end.
function showThread() {
  composer.clearError();
  inspector.close();
  commit();
  follower.follow();
}

async function send() {
  const { mode } = state;
  const mine = thread();
  if (!maySend()) return;
  if (!mine.draft) return byId("prompt").focus();
  const settings = composer.readSettings();
  if (!settings) return;
  const turn = { prompt: mine.draft, answer: null, failure: null, verdict: null };
  mine.turns.push(turn);
  if (mode === "chat") mine.draft = "";
  const refusal = await answer(turn, settings);
  // A refused message goes back to the box to be corrected, unless the box has moved on.
  if (refusal && state.mode === mode && [turn.prompt, ""].includes(mine.draft)) {
    mine.draft = mine.turns.pop().prompt;
    commit();
    composer.showError(refusal.message, refusal.param);
  } else {
    cleared.delete(mode);
  }
}

// With the settings as they are now. The same seed brings back the same answer, this time whole.
function retry(turn) {
  const settings = !runner.running && composer.readSettings();
  if (settings) answerAgain(turn, { ...settings, seed: settings.seed ?? turn.answer?.settings.seed });
}

function lengthen(turn, maxTokens) {
  if (!runner.running) answerAgain(turn, { ...turn.answer.settings, max_tokens: maxTokens });
}

async function answerAgain(turn, settings) {
  const { failure } = turn;
  composer.focus(); // The button that had the focus is about to go.
  const refusal = await answer(turn, settings);
  if (!refusal) return;
  turn.failure = failure;
  commit();
  composer.showError(refusal.message, refusal.param);
}

async function answer(turn, settings) {
  const { turns } = thread();
  makeRoom();
  const done = runner.answer(state.mode, turns, turn, settings);
  if (turn === turns.at(-1)) follower.follow();
  const refusal = await done;
  if (!refusal) announce(transcript.viewOf(turn).summary);
  return refusal;
}

async function replay(turn) {
  if (runner.running) return;
  makeRoom();
  const verdict = transcript.viewOf(turn).element.querySelector(".verdict");
  const done = runner.replay(state.mode, thread().turns, turn);
  verdict.scrollIntoView({ block: "nearest" });
  await done;
  follower.revealRestOf(verdict);
  announce(turn.verdict?.words ?? "You stopped the replay.");
}

// Puts away what belongs to the last request, and what a narrow screen has no room for.
function makeRoom() {
  announce("");
  composer.clearError();
  composer.showSettings(false);
  inspector.close();
}

function announce(words) {
  byId("announcer").textContent = words;
}

byId("modes").addEventListener("change", ({ target }) => {
  state.mode = target.value;
  showThread();
});
byId("stop").addEventListener("click", () => {
  runner.stop();
  composer.focus();
});
byId("clear").addEventListener("click", () => {
  if (runner.running || !thread().turns.length) return;
  cleared.set(state.mode, thread().turns.splice(0));
  showThread();
  composer.focus();
});
byId("undo").addEventListener("click", () => {
  thread().turns = cleared.get(state.mode);
  cleared.delete(state.mode);
  showThread();
  composer.focus();
});
byId("toggle-settings").addEventListener("click", () => inspector.close());
document.addEventListener("keydown", ({ key, isComposing }) => {
  if (key !== "Escape" || isComposing) return;
  if (runner.running) runner.stop();
  else inspector.close();
});
inspector.addEventListener("select", () => {
  follower.pause();
  composer.showSettings(false);
});

runner.addEventListener("change", commit);
runner.addEventListener("progress", () => {
  transcript.render(state.mode, thread().turns, { server, running: runner.running }, runner.running.turn);
});
server.addEventListener("change", () => {
  const { draft, turns } = state.threads.chat;
  if (!server.canChat && state.mode === "chat" && !draft && !turns.length) state.mode = "complete";
  render();
});
askForKeyWhenLocked(api, server, () => {
  const last = thread().turns.at(-1);
  composer.focus();
  if (last?.failure?.kind === "key") retry(last);
});
// A phone may discard a hidden tab with no further event.
document.addEventListener("visibilitychange", () => document.hidden && save(state));
// The browser is about to cut the connection, which would look like the server's doing.
for (const type of ["beforeunload", "pagehide"]) {
  addEventListener(type, () => {
    runner.stop("reloaded");
    save(state);
  });
}

render();
composer.focus();
server.check();
