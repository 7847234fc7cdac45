// Reads a stream into an answer, which is plain data with one shape for both routes.
//
// A token is {id, name, text, offset, logprob, alternatives, kept, special}. `name` is the server's
// spelling. `text` is what it adds to the text, which is nothing for the first bytes of a character.
// A token whose name is empty has `special`, such as "<|im_end|>", if it is a special token.

// Yields the same answer each time it has grown. `settings` are kept in it, for a replay.
export async function* readAnswer(api, { path, body }, settings, signal) {
  const chatTokens = chatTokenReader();
  const specials = new Map();
  let answer, first, promptIds;
  for await (const chunk of api.stream(path, body, signal)) {
    const time = performance.now();
    const [choice] = chunk.choices;
    promptIds ??= chunk.prompt_token_ids ?? choice.prompt_token_ids;
    if (!choice.logprobs && !choice.finish_reason) continue; // A chat opens with its role alone.
    answer ??= newAnswer(chunk, settings, promptIds.length);

    const tokens = !choice.logprobs ? [] : choice.delta ? chatTokens(choice) : completionTokens(choice);
    // An echoed prompt's tokens come before the generated ones.
    const echoed = body.echo ? (choice.prompt_token_ids ?? []) : [];
    const ids = [...echoed, ...choice.token_ids];
    for (const [i, token] of tokens.entries()) {
      Object.assign(token, { id: ids[i], kept: choice.drafted[i - echoed.length] });
      if (!token.name) {
        if (!specials.has(token.id)) specials.set(token.id, await spell(api, token.id, signal));
        token.special = specials.get(token.id);
      }
      answer.tokens.push(token);
    }
    answer.content += choice.delta?.content ?? "";
    answer.finishReason = choice.finish_reason;
    first ??= { time, count: answer.tokens.length };
    answer.timed = { tokens: answer.tokens.length - first.count, seconds: (time - first.time) / 1000 };
    yield answer;
  }
}

function newAnswer({ seed, model, system_fingerprint: fingerprint }, settings, promptLength) {
  return {
    settings: { ...settings, seed },
    model,
    fingerprint,
    promptLength,
    tokens: [],
    content: "", // What a chat's next turn sends back: the text, less any reasoning.
    finishReason: null,
    timed: null, // From the first chunk on, so that a prompt which is cached the second time does not count.
  };
}

// The name is a nicety, so failing to get it does not fail the answer.
async function spell(api, id, signal) {
  const body = { tokens: [id], skip_special_tokens: false };
  const reply = await api.json("detokenize", { body, signal }).catch(() => null);
  return reply?.prompt.trim() ?? "";
}

// Chat has no offsets, so they are counted here, from the start of the answer.
function chatTokenReader() {
  const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  let codePoints = 0;
  return ({ logprobs: { content }, finish_reason }) =>
    content.map(({ token: name, logprob, bytes, top_logprobs: best }, i) => {
      const isLast = finish_reason && i === content.length - 1;
      const text = name.startsWith("bytes:\\x")
        ? decoder.decode(Uint8Array.from(bytes), { stream: !isLast })
        : decoder.decode() + name;
      const offset = codePoints;
      codePoints += [...text].length;
      return { name, text, offset, logprob, alternatives: best.map((it) => [it.token, it.logprob]) };
    });
}

function completionTokens({ text, logprobs }) {
  const characters = [...text];
  const starts = logprobs.text_offset.map((offset) => offset - logprobs.text_offset[0]);
  return logprobs.tokens.map((name, i) => ({
    name,
    text: characters.slice(starts[i], starts[i + 1]).join(""),
    offset: logprobs.text_offset[i],
    logprob: logprobs.token_logprobs[i],
    alternatives: Object.entries(logprobs.top_logprobs[i] ?? {}).sort((a, b) => b[1] - a[1]),
  }));
}
