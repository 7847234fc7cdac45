// What a replay showed: {kind, words}.

import { keptCount, tokensPerSecond } from "./figures.js";

const FEWEST_COMPARED_SECONDS = 0.25;
// One run against one run cannot tell speeds apart that are closer than this ratio.
const NOISE = 1.1;

export function compare(answer, replay) {
  const count = answer.tokens.length;
  const at = firstDifference(answer.tokens, replay.tokens);
  if (at >= 0) {
    return { kind: "differs", words: `The replay differs at token ${at + 1} of ${count}, under the same fingerprint.` };
  }
  const all = count === 1 ? "The token and its logprobs" : `All ${count} tokens and their logprobs`;
  return { kind: "matches", words: `${all} match, bit for bit. ${compareSpeeds(answer, replay)}` };
}

// How the server that gave `now` differs from the one that gave `then`. Both are {model, fingerprint}.
export function describeChange(then, now) {
  if (then.model !== now.model) return `it now runs ${now.model}, not ${then.model}`;
  return `${now.model} now has the fingerprint ${now.fingerprint}, not ${then.fingerprint}`;
}

export function serverChanged(then, now) {
  const words = `This answer cannot be replayed, because the server has changed: ${describeChange(then, now)}.`;
  return { kind: "changed", words };
}

// JSON carries each logprob exactly. A token has no alternatives if a reload had no room for them.
function firstDifference(tokens, others) {
  const bits = ({ id, logprob, alternatives }, withAlternatives) =>
    JSON.stringify([id, logprob, withAlternatives && alternatives]);
  const at = tokens.findIndex((token, i) => {
    const withAlternatives = token.alternatives !== null;
    return !others[i] || bits(token, withAlternatives) !== bits(others[i], withAlternatives);
  });
  return at < 0 && others.length > tokens.length ? tokens.length : at;
}

function compareSpeeds(answer, replay) {
  if (!keptCount(answer)) return "No guess was kept, so there is no speed-up to show.";
  const [speculative, plain] = [answer, replay].map(tokensPerSecond);
  if (!speculative || !plain || Math.min(answer.timed.seconds, replay.timed.seconds) < FEWEST_COMPARED_SECONDS) {
    return "The answer is too short to time.";
  }
  const speeds = `${speculative.toFixed(1)} against ${plain.toFixed(1)} tokens/s`;
  const ratio = speculative / plain;
  if (ratio > NOISE) return `Speculation was ${ratio.toFixed(1)}× as fast: ${speeds}.`;
  return `Speculation was ${ratio < 1 / NOISE ? "slower this time" : "about as fast"}: ${speeds}.`;
}
