"""The probes. Each sends ordinary requests, and raises a `Finding` unless all is well.

Nothing here knows the model: an answer is only ever compared with another answer, or with itself.
"""

import math
from itertools import pairwise

from lockstep.check.answers import Answer, Token, first_difference, first_unequal
from lockstep.check.findings import NotSupported, Wrong
from lockstep.check.server import Body, Server

_STORY = "Here is a short story about a lighthouse keeper and a storm.\n\nOne night,"
_LIST = "Ten things to pack for a week in the mountains:\n1."
_WIDE = "Four Japanese cities, each with an emoji:\n東京 🗼\n京都 ⛩️\n"
_ECHOES = ("\n1. Carol has 20", " Cafe\u0301 in 東京 🙂,  a != b , 'c' .")
_PROMPTS = (_STORY, _LIST, _WIDE, "def fibonacci(n):\n")
_ALTERNATIVES = 5
# Room for a server that rounds its logprobs, or computes them in 16 bits.
_MOST_PROBABILITY = 1.02


def seed(server: Server) -> None:
    body = _sampled(server, _STORY)
    first = server.answer(body)
    for _ in range(2):
        _same(first, server.answer(body), "at first", "when sent again")
    others = (server.answer(body | {"seed": other}) for other in (1, 2, 3))
    if all(other.text == first.text for other in others):
        raise Wrong("Four seeds give the same text at temperature 1.", first.curl)


def crowd(server: Server) -> None:
    body = _sampled(server, _STORY)
    alone = server.answer(body)
    bodies = [
        _sampled(server, f"Note {i}. " * i + _PROMPTS[i % 4], seed=i, max_tokens=8 + 2 * i)
        for i in range(13)
    ]
    places = (0, 7, 15)
    for place in places:
        bodies.insert(place, body)
    answers = server.together(bodies)
    for place in places:
        _same(alone, answers[place], "alone", f"among {len(bodies)} requests")


def neighbours(server: Server) -> None:
    greedy, seeded = _greedy(server, _LIST, max_tokens=16), _sampled(server, _LIST, max_tokens=16)
    try:
        penalised_alone = server.answer(penalised := greedy | {"repetition_penalty": 2})
    except NotSupported:
        penalised_alone = server.answer(penalised := greedy | {"frequency_penalty": 2})
    pairs = [(penalised, penalised_alone)] * 10 + [(seeded, server.answer(seeded))] * 10
    curls = [alone.curl for _, alone in pairs]
    for order in (pairs, pairs[::-1]):
        answers = server.together([body for body, _ in order])
        for (body, alone), answer in zip(order, answers, strict=True):
            among = "beside seeded requests" if body is penalised else "beside penalised requests"
            if difference := first_difference(alone, answer, "alone", among):
                raise Wrong(difference, alone.curl, *curls)


def samples(server: Server) -> None:
    body = _sampled(server, _STORY, n=4, max_tokens=16)
    first, again = server.answers(body), server.answers(body)
    if len(first) == 1:
        raise NotSupported("The reply to n: 4 has one choice.", first[0].curl)
    if len(first) != 4 or len(again) != 4:
        raise Wrong(f"n: 4 gave {len(first)} choices, and then {len(again)}.", first[0].curl)
    if len({answer.text for answer in first}) == 1:
        raise Wrong("All four choices are the same.", first[0].curl)
    for index, pair in enumerate(zip(first, again, strict=True)):
        _same(*pair, f"in choice {index}", "when sent again")


def logprobs(server: Server) -> None:
    asked = server.alternatives(_ALTERNATIVES)
    for body in (_sampled(server, _STORY, **asked), _greedy(server, _WIDE, **asked)):
        answer = _scored(server.answer(body))
        if answer.completion_tokens not in (None, count := len(answer.tokens)):
            detail = f"{count} tokens have logprobs, but usage counts {answer.completion_tokens}."
            raise Wrong(detail, answer.curl)
        if body["temperature"] and all(token.logprob == 0 for token in answer.tokens):
            raise Wrong("Every logprob is 0.0.", answer.curl)
        for index, token in enumerate(answer.tokens):
            if fault := _fault_in_row(token, greedy=not body["temperature"]):
                raise Wrong(f"Token {index}, {token.text!r}, {fault}.", answer.curl)


def _fault_in_row(token: Token, greedy: bool) -> str | None:
    if token.logprob is None or not -math.inf < token.logprob <= 0:
        return f"has the logprob {token.logprob}"
    values = [value for _, value in token.alternatives]
    if not values:
        return None
    if len(values) < _ALTERNATIVES:
        return f"has {len(values)} alternatives where {_ALTERNATIVES} were asked for"
    if not all(value <= 0 for value in values):
        return f"has alternatives with the logprobs {values}"
    if (total := sum(map(math.exp, values))) > _MOST_PROBABILITY:
        return f"has alternatives whose probabilities add up to {total:.3f}"
    if token.logprob > min(values) and token.logprob not in values:
        return f"has the logprob {token.logprob}, which its own row lacks"
    if greedy and token.logprob < max(values):
        return f"was chosen greedily at {token.logprob}, below an alternative at {max(values)}"
    return None


def rescoring(server: Server) -> None:
    _needs_completions(server)
    # At temperature 1 with nothing cut, raw and processed logprobs are the same thing.
    made = _scored(server.answer(_sampled(server, _STORY, logprobs=1, return_token_ids=True)))
    if not (made.ids and made.prompt_ids):
        raise NotSupported("The reply has no token ids to score.", made.curl)
    ids = made.prompt_ids + made.ids
    # One token more, since many servers refuse to generate none.
    scored = _scored(server.answer(_greedy(server, ids, echo=True, logprobs=1, max_tokens=1)))
    if len(scored.tokens) < len(made.ids):
        raise NotSupported("The reply has no logprobs for its prompt.", scored.curl)
    ours = [token.logprob for token in made.tokens]
    theirs = [token.logprob for token in scored.tokens[len(made.prompt_ids) : len(ids)]]
    if len(ours) != len(theirs):
        detail = f"{len(ours)} tokens had logprobs when generated and {len(theirs)} when scored."
        raise Wrong(detail, made.curl, scored.curl)
    if (at := first_unequal(ours, theirs)) is not None:
        raise Wrong(
            f"The logprob of token {at}, {made.tokens[at].text!r}, is {ours[at]} when generated "
            f"and {theirs[at]} when scored.",
            made.curl,
            scored.curl,
        )


def echo(server: Server) -> None:
    _needs_completions(server)
    for prompt in _ECHOES:
        answer = _scored(
            server.answer(_greedy(server, prompt, echo=True, logprobs=1, max_tokens=4))
        )
        if not answer.text.startswith(prompt):
            if len(answer.tokens) <= 4:
                raise NotSupported("The reply does not echo its prompt.", answer.curl)
            raise Wrong(f"The prompt {prompt!r} came back as {answer.text!r}.", answer.curl)
        if len(answer.tokens) <= 4:
            raise NotSupported("The reply has no logprobs for its prompt.", answer.curl)
        offsets = [token.offset for token in answer.tokens if token.offset is not None]
        if not offsets:
            raise NotSupported("The reply has no text_offset.", answer.curl)
        if fault := _fault_in_tiling(answer, offsets):
            raise Wrong(fault, answer.curl)


def _fault_in_tiling(answer: Answer, offsets: list[int]) -> str | None:
    if offsets[0] != 0:
        return f"The first offset is {offsets[0]}."
    spans = pairwise([*offsets, len(answer.text)])
    for index, (token, (start, end)) in enumerate(zip(answer.tokens, spans, strict=True)):
        if end < start:
            return f"Token {index}, {token.text!r}, starts at {start} and ends at {end}."
        if token.text != answer.text[start:end] and not token.text.startswith("bytes:"):
            return (
                f"Token {index} is {token.text!r}, but its offsets, {start} to {end}, "
                f"point at {answer.text[start:end]!r}."
            )
        if index and token.logprob is None:
            return f"Token {index}, {token.text!r}, has no logprob."
    return None


def stream(server: Server) -> None:
    # Several lengths, so that one is likely to end inside a character.
    for length in (1, 2, 3, 24):
        _streams_alike(server, _greedy(server, _WIDE, max_tokens=length))


def stop(server: Server) -> None:
    body = _greedy(server, _STORY)
    whole = server.answer(body)
    clean = max(whole.text.split("\ufffd"), key=len)
    # Long enough to cross from one token into the next.
    if not (string := clean[len(clean) // 2 :][:8]):
        raise NotSupported("The answer has no text to take a stop string from.", whole.curl)
    cut = _streams_alike(server, body | {"stop": [string]})
    if (cut.text, cut.finish_reason) != (wanted := whole.text.partition(string)[0], "stop"):
        raise Wrong(
            f"With the stop string {string!r} the text should end {wanted[-30:]!r}. It ends "
            f"{cut.text[-30:]!r}, with the reason {cut.finish_reason!r}.",
            whole.curl,
            cut.curl,
        )


def chat(server: Server) -> None:
    server = server.by_chat()
    _streams_alike(server, _greedy(server, _WIDE))


def _streams_alike(server: Server, body: Body) -> Answer:
    plain, streamed = server.answer(body), server.answer(body | {"stream": True})
    _same(plain, streamed, "plain", "streamed")
    if len(plain.tokens) != len(streamed.tokens):
        detail = f"{len(plain.tokens)} tokens have logprobs plain, {len(streamed.tokens)} streamed."
        raise Wrong(detail, plain.curl, streamed.curl)
    if (at := first_unequal(plain.tokens, streamed.tokens)) is not None:
        detail = f"Token {at} is {plain.tokens[at]} plain and {streamed.tokens[at]} streamed."
        raise Wrong(detail, plain.curl, streamed.curl)
    return plain


def greedy_against(server: Server, other: Server) -> None:
    _compare(server, other, temperature=0)


def seeded_against(server: Server, other: Server) -> None:
    _compare(server, other, temperature=0.8, seed=1234)


def _compare(server: Server, other: Server, **fields: object) -> None:
    if server.is_chat != other.is_chat:
        server, other = server.by_chat(), other.by_chat()
    for prompt in _PROMPTS:
        ours, theirs = (
            it.answer(it.body(prompt, max_tokens=48, **fields)) for it in (server, other)
        )
        _same(ours, theirs, f"at {server.url}", f"at {other.url}")


def _greedy(server: Server, prompt: str | list[int], **fields: object) -> Body:
    return server.body(prompt, max_tokens=24, temperature=0) | fields


def _sampled(server: Server, prompt: str, **fields: object) -> Body:
    return server.body(prompt, max_tokens=32, temperature=1, seed=99) | fields


def _same(a: Answer, b: Answer, there: str, here: str) -> None:
    if difference := first_difference(a, b, there, here):
        raise Wrong(difference, a.curl, b.curl)


def _scored(answer: Answer) -> Answer:
    if not answer.tokens:
        raise NotSupported("The reply has no logprobs.", answer.curl)
    return answer


def _needs_completions(server: Server) -> None:
    if server.is_chat:
        raise NotSupported("It needs /v1/completions, and the server has only chat.")


PROBES = (
    ("seed", "A seed gives the same answer each time", seed),
    ("crowd", "A seeded answer is the same in a crowd", crowd),
    ("neighbours", "Penalised neighbours change nothing", neighbours),
    ("samples", "With n and a seed, choices differ and repeat", samples),
    ("logprobs", "Logprobs and alternatives are real", logprobs),
    ("rescoring", "Scoring generated ids gives their logprobs", rescoring),
    ("echo", "Echoed tokens tile the text", echo),
    ("stream", "A stream equals the plain reply", stream),
    ("stop", "A stop string cuts both at the same place", stop),
    ("chat", "A chat's stream equals its plain reply", chat),
)
COMPARISONS = (
    ("against-greedy", "The other server gives the same greedy answers", greedy_against),
    ("against-seeded", "The other server gives the same seeded answers", seeded_against),
)
