"""A small OpenAI-compatible server that is right in all but the faults that it is given.

A token is one character, its id is its code point, and the model is a hash of the text so far.
"""

import json
import math
import random
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

LETTERS = "abcdefg \u2028東"
DRIFT = 1e-9
# Faults that show only in company. With one, a request waits a moment for another to arrive.
IN_COMPANY = {"batch_changes_bits", "penalty_leaks"}


class Refusal(Exception):
    """Its arguments are the status and the message."""


def row_after(text):
    chance = random.Random(text)
    weights = {letter: 0.1 + chance.random() for letter in LETTERS}
    return {it: math.log(weight / sum(weights.values())) for it, weight in weights.items()}


class Fake:
    def __init__(self, faults, key, refusal):
        self.faults, self.key, self.refusal = set(faults), key, refusal
        self._company = {}  # For each request under way, all that it has run beside.
        self._arrival = threading.Condition()

    def reply(self, path, body):
        """The reply, or a stream's list of chunks."""
        if refusal := self.refusal(path, body):
            raise Refusal(*refusal)
        is_chat = "chat" in path
        choices = self._choices(body, self._neighbours(body), is_chat)
        if not body.get("stream"):
            shaped = [self._shaped(body, is_chat, "message", **it) for it in choices]
            count = sum(len(it["rows"]) - it["echoed"] for it in choices)
            return {"choices": shaped, "usage": {"completion_tokens": count}}
        (choice,) = choices
        rows = choice["rows"] + choice["unsent"] * ("stream_leaks_stop" in self.faults)
        if "stream_repeats" in self.faults or (is_chat and "chat_repeats" in self.faults):
            rows = rows[:1] + rows
        parts = [choice | {"rows": [row], "reason": None} for row in rows] + [choice | {"rows": []}]
        return [{"choices": [self._shaped(body, is_chat, "delta", **it)]} for it in parts]

    def _neighbours(self, body):
        if not (self.faults & IN_COMPANY and {"seed", "repetition_penalty"} & body.keys()):
            return []
        with self._arrival:
            mine = [other for other, _ in self._company.values()]
            for _, theirs in self._company.values():
                theirs.append(body)
            self._company[id(body)] = body, mine
            self._arrival.wait(0.1)
            del self._company[id(body)]
        return mine

    def _choices(self, body, neighbours, is_chat):
        prompt = body["messages"][0]["content"] if is_chat else body["prompt"]
        prompt = prompt if isinstance(prompt, str) else "".join(map(chr, prompt))
        penalised = [body, *(neighbours if "penalty_leaks" in self.faults else ())]
        penalty = any({"repetition_penalty", "frequency_penalty"} & it.keys() for it in penalised)
        drift = DRIFT * bool(neighbours and "batch_changes_bits" in self.faults)
        echoed = len(prompt) if body.get("echo") and "ignores_echo" not in self.faults else 0
        choices = []
        for index in range(body.get("n", 1)):
            text = prompt
            for _ in range(body["max_tokens"]):
                text += self._next(body, index, text, penalty)
            rows = [self._row(text, at, len(prompt), drift) for at in range(len(text))]
            cut = text.find(body["stop"][0], len(prompt)) if "stop" in body else -1
            end = len(text) if cut < 0 or "ignores_stop" in self.faults else cut
            choice = {"index": index, "prompt": prompt, "echoed": echoed}
            choice |= {"rows": rows[len(prompt) - echoed : end], "unsent": rows[end : end + 2]}
            choices.append(choice | {"reason": "length" if end == len(text) else "stop"})
        return choices

    def _next(self, body, index, text, penalty):
        row = row_after(text)
        if penalty:
            row = {it: logprob - 3 * (it in text) for it, logprob in row.items()}
        if body.get("temperature") == 0 or "always_greedy" in self.faults:
            return max(row, key=row.get)
        seed = random.random() if "ignores_seed" in self.faults else body.get("seed")
        if "draft_changes_samples" in self.faults and text.endswith("東"):
            seed = "another"
        chance = random.Random(f"{seed} {0 if 'same_samples' in self.faults else index} {text}")
        return chance.choices(list(row), [math.exp(it) for it in row.values()])[0]

    def _row(self, text, at, prompt_length, drift):
        in_prompt = at < prompt_length
        row = row_after(text[: at + (in_prompt and "scores_from_the_wrong_row" in self.faults)])
        drift += DRIFT * (in_prompt and "prefill_changes_bits" in self.faults)
        row = {it: logprob - drift for it, logprob in row.items()}
        row.setdefault(text[at], -20.0)
        if "zero_logprobs" in self.faults:
            row = {text[at]: 0.0}
        elif "logits_for_logprobs" in self.faults:
            row = {it: logprob - max(row.values()) for it, logprob in row.items()}
        offset = len(text[:at].encode()) if "offsets_count_bytes" in self.faults else at
        name = text[at]
        if in_prompt and "tokens_repeat_context" in self.faults:
            name = text[max(0, at - 2) : at + 1]
        return {"text": text[at], "name": name, "row": row if at else None, "offset": offset}

    def _shaped(self, body, is_chat, holder, *, index, prompt, rows, reason, **_):
        text = "".join(it["text"] for it in rows)
        choice = {"index": index, "finish_reason": reason}
        choice |= {holder: {"content": text}} if is_chat else {"text": text}
        if body.get("return_token_ids") and "no_ids" not in self.faults:
            ids = {"token_ids": text, "prompt_token_ids": prompt}
            choice |= {name: list(map(ord, it)) for name, it in ids.items()}
        if "logprobs" not in body or "ignores_logprobs" in self.faults:
            return choice
        if "last_token_has_no_entry" in self.faults and reason:
            rows = rows[:-1]
        count = body.get("top_logprobs", body["logprobs"]) - ("alternatives_collide" in self.faults)
        chosen = [it["row"] and it["row"][it["text"]] for it in rows]
        best = [sorted((it["row"] or {}).items(), key=lambda it: -it[1])[:count] for it in rows]
        if is_chat:
            best = [[{"token": it, "logprob": value} for it, value in row] for row in best]
            content = [
                {"token": it["name"], "logprob": logprob, "top_logprobs": row}
                for it, logprob, row in zip(rows, chosen, best, strict=True)
            ]
            return choice | {"logprobs": {"content": content}}
        logprobs = {"tokens": [it["name"] for it in rows], "token_logprobs": chosen}
        logprobs |= {"top_logprobs": list(map(dict, best))}
        return choice | {"logprobs": logprobs | {"text_offset": [it["offset"] for it in rows]}}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._answer(lambda: {"data": [{"id": "it's $fake"}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self._answer(lambda: self.server.fake.reply(self.path, body))

    def _answer(self, make):
        try:
            if (key := self.server.fake.key) and self.headers["authorization"] != f"Bearer {key}":
                raise Refusal(401, "Wrong key.")
            status, reply = 200, make()
        except Refusal as refusal:
            status, reply = refusal.args[0], {"error": {"message": refusal.args[1]}}
        if isinstance(reply, list):
            events = [json.dumps(it, ensure_ascii=False) for it in reply] + ["[DONE]"]
            data = "".join(f"data: {it}\r\n\r\n" for it in events)
        else:
            data = json.dumps(reply)
        self.send_response(status)
        self.send_header("Retry-After", "0")
        self.end_headers()
        self.wfile.write(data.encode())

    def log_message(self, *_):
        pass


class Listener(ThreadingHTTPServer):
    request_queue_size = 64


@contextmanager
def fake_server(*faults, key=None, refusal=lambda path, body: None):
    """Yields its URL. `refusal` may give a status and a message for a request."""
    with Listener(("127.0.0.1", 0), Handler) as listener:
        listener.fake = Fake(faults, key, refusal)
        threading.Thread(target=listener.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{listener.server_port}"
        finally:
            listener.shutdown()
