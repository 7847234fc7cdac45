// The request that a turn stands for: {path, body}.

// `earlier` are the turns before it. `settings` are temperature, max_tokens, seed and alternatives.
export function requestFor(mode, earlier, prompt, { alternatives, ...sampling }) {
  const extras = { return_token_ids: true, return_speculation: true };
  if (mode === "chat") {
    const messages = [...earlier.flatMap(messagesOf), { role: "user", content: prompt }];
    const body = { messages, ...sampling, logprobs: true, top_logprobs: alternatives, ...extras };
    return { path: "v1/chat/completions", body };
  }
  const options = mode === "score" ? { echo: true, max_tokens: 0 } : sampling;
  return { path: "v1/completions", body: { prompt, ...options, logprobs: alternatives, ...extras } };
}

// A message that got no answer is left out: many templates refuse two user messages in a row.
function messagesOf({ prompt, answer }) {
  if (!answer) return [];
  return [
    { role: "user", content: prompt },
    { role: "assistant", content: answer.content },
  ];
}
