// One answer as it streams: its tokens in one shape for both routes, and its figures.

export class Answer {
  // Each is {id, name, text, offset, logprob, alternatives, kept}. `name` is the server's spelling;
  // `text` is what it adds to the text, which is nothing for the first bytes of a character.
  tokens = [];
  content = "";
  #decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  #codePoints = 0;
  #first;
  #last;

  constructor(path, body) {
    this.path = path;
    this.body = { ...body, return_token_ids: true, return_speculation: true };
  }

  // Yields the tokens of each chunk.
  async *read(api, signal) {
    for await (const chunk of api.stream(this.path, this.body, signal)) {
      this.seed = chunk.seed;
      const [choice] = chunk.choices;
      this.content += choice.delta?.content ?? "";
      if (!choice.logprobs) continue;
      const tokens = choice.delta ? this.#chatTokens(choice) : completionTokens(choice);
      // An echoed prompt's tokens come before the generated ones.
      const echoed = this.body.echo ? (choice.prompt_token_ids ?? []) : [];
      const ids = [...echoed, ...choice.token_ids];
      tokens.forEach((token, i) => {
        this.tokens.push(Object.assign(token, { id: ids[i], kept: choice.drafted[i - echoed.length] }));
      });
      this.#last = { time: performance.now(), count: this.tokens.length };
      this.#first ??= this.#last;
      yield tokens;
    }
  }

  // From the first chunk on, so that a prompt which is cached the second time does not count.
  get tokensPerSecond() {
    const milliseconds = this.#last?.time - this.#first?.time;
    return milliseconds > 0 ? (1000 * (this.#last.count - this.#first.count)) / milliseconds : null;
  }

  get keptCount() {
    return this.tokens.filter((token) => token.kept).length;
  }

  // The same request with the seed that it was given, and no speculation.
  replay() {
    return new Answer(this.path, { ...this.body, seed: this.seed, speculate: false });
  }

  // The index of the first token whose id or numbers differ, or -1. JSON carries each logprob exactly.
  firstDifference(other) {
    const bits = (token) => JSON.stringify(token && [token.id, token.logprob, token.alternatives]);
    const longer = this.tokens.length > other.tokens.length ? this : other;
    return longer.tokens.findIndex((_, i) => bits(this.tokens[i]) !== bits(other.tokens[i]));
  }

  // Chat has no offsets, so they are counted here, from the start of the answer.
  #chatTokens({ logprobs }) {
    return logprobs.content.map(({ token: name, logprob, bytes, top_logprobs: best }) => {
      const text = name.startsWith("bytes:\\x")
        ? this.#decoder.decode(Uint8Array.from(bytes), { stream: true })
        : this.#decoder.decode() + name;
      const offset = this.#codePoints;
      this.#codePoints += [...text].length;
      return { name, text, offset, logprob, alternatives: best.map((it) => [it.token, it.logprob]) };
    });
  }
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
