// The numbers under an answer.

import { percent } from "./dom.js";

// Below this, a speed says more about the network and the browser than about the model.
const FEWEST_TIMED_TOKENS = 16;

export const keptCount = ({ tokens }) => tokens.filter((token) => token.kept).length;

export function tokensPerSecond({ timed: { tokens, seconds } }) {
  return tokens >= FEWEST_TIMED_TOKENS && seconds > 0 ? tokens / seconds : null;
}

export function generationFigures(answer) {
  const kept = keptCount(answer);
  return {
    Tokens: answer.tokens.length,
    "Tokens/s": tokensPerSecond(answer)?.toFixed(1),
    "Kept guesses": kept ? `${kept} (${percent(kept / answer.tokens.length)})` : null,
    Seed: answer.settings.seed,
  };
}

export function scoreFigures({ tokens }) {
  const scored = tokens.filter((token) => token.logprob !== null);
  const total = scored.reduce((sum, token) => sum + token.logprob, 0);
  return {
    Tokens: tokens.length,
    Scored: scored.length,
    "Total logprob": scored.length ? total.toFixed(4) : null,
    Perplexity: scored.length ? Math.exp(-total / scored.length).toFixed(2) : null,
  };
}
