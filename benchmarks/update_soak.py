"""Weight updates under load, with two replicas of which one is killed again and again.

    python -m benchmarks.update_soak [--updates 50] [--concurrency 8] [--seed 0]

It starts its own `lockstep serve` on loopback with a tiny random model, and kills only that
command's children. The updates take turns: a folder over HTTP, tensors from another client, and a
folder under `/pause?mode=keep`. Afterwards each checkpoint is loaded afresh, and must give the
fingerprint, ids and logprobs of every reply, or part of one, that named it. No reply may name
weights older than the last update that had been answered when it was sent. One replica is spared,
so that its memory is followed from start to end. The exit status is 1 if anything was wrong.
"""

import argparse
import random
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import httpx
from safetensors.torch import load_file

import lockstep
from tests.support.models import write_model
from tests.support.processes import service_processes
from tests.support.replies import samples
from tests.support.stack import serve
from tests.support.tokenizers import write_byte_level_tokenizer
from tests.support.waiting import wait_until

# No multiple of 3, so that kills meet each kind of update. Each restart waits twice as long.
UPDATES_A_KILL = 8
MOST_GROWTH = 0.05  # Of a process's memory, over the second half of the updates.
# About 14 MB of weights, so that a copy left behind by each update would show.
SHAPE = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 3, "head_dim": 64}


@dataclass(frozen=True)
class Part:
    """Tokens that were generated under one fingerprint, and all that came before them."""

    context: list[int]
    seed: int
    tokens: list[tuple[int, float]]


def write_checkpoints(root, count, **shape):
    folders = [Path(root) / f"step-{step}" for step in range(count + 1)]
    for step, folder in enumerate(folders):
        folder.mkdir()
        write_model(folder, write_byte_level_tokenizer(folder), seed=step, **shape)
    return folders


class UpdateSoak:
    def __init__(self, url, trainer, checkpoints, kill, seed=0):
        """`kill` ends one generator, which must then come back on its first checkpoint."""
        self.url, self.trainer, self.checkpoints, self.kill = url, trainer, checkpoints, kill
        self.rng = random.Random(seed)
        self.fingerprints = [trainer.info().system_fingerprint]  # By checkpoint.
        self.replies = []  # The newest checkpoint when it was sent, and its parts by fingerprint.
        self.kills, self.cut_off, self.problems = 0, 0, []
        self._last_killed = 0.0
        self._sending, self._stopping = threading.Event(), threading.Event()

    def run(self, concurrency, after_update=lambda: None):
        with ThreadPoolExecutor(concurrency + 1) as threads, self._connect() as http:
            senders = [threads.submit(self._send, self.rng.random()) for _ in range(concurrency)]
            try:
                for step in range(1, len(self.checkpoints)):
                    killing, kills = None, step % UPDATES_A_KILL == 2
                    if kills:  # The load rests until both are up, or replies would pile up.
                        self._sending.clear()
                        wait_until(lambda: self._generators_up(http) == 2)
                    self._wait_for_replies(concurrency, senders)
                    if kills:
                        killing = threads.submit(self._kill_after, self.rng.uniform(0, 0.2))
                    self.fingerprints.append(self._update(http, step))
                    if killing:
                        killing.result()
                    self._wait_for_replies(concurrency, senders)
                    after_update()
            finally:
                self._stopping.set()
                self._sending.set()
            for sender in senders:
                sender.result()

    def verify(self, fresh_server):
        """`fresh_server(folder)` gives a client of a model that has had no update."""
        parts = defaultdict(list)
        for newest, reply in self.replies:
            if reply[0][0] not in self.fingerprints[newest:]:
                self.problems.append(f"old or unknown weights answered after update {newest}")
            for fingerprint, part in reply:
                parts[fingerprint].append(part)
        for folder, fingerprint in zip(self.checkpoints, self.fingerprints, strict=True):
            with fresh_server(folder) as fresh, ThreadPoolExecutor(8) as threads:
                if fresh.info().system_fingerprint != fingerprint:
                    self.problems.append(f"a fresh start on {folder.name} has another fingerprint")
                for replays in threads.map(partial(_replays, fresh), parts.pop(fingerprint, [])):
                    if not replays:
                        self.problems.append(f"wrong ids or logprobs under {folder.name}")
        self.problems += [f"no checkpoint has the fingerprint {each}" for each in parts]
        return self.problems

    def _connect(self):
        return httpx.Client(base_url=self.url, timeout=240, trust_env=False, verify=False)

    def _update(self, http, step):
        folder = self.checkpoints[step]
        if step % 3 == 0:
            return self.trainer.update_weights(load_file(folder / "model.safetensors"))
        if step % 3 == 1:
            reply = http.post("/update_weights_from_disk", json={"model_path": str(folder)})
        else:
            http.post("/pause", params={"mode": "keep"}).raise_for_status()
            reply = http.post("/update_weights", json={"weight_dir": str(folder)})
            http.post("/resume").raise_for_status()
        return reply.raise_for_status().json()["system_fingerprint"]

    def _generators_up(self, http):
        page = http.get("/metrics").text
        serving = samples(page, "lockstep:serving")
        up = sum(value for (_, service), value in serving.items() if service == "generator")
        return up + sum(samples(page, "lockstep:kept_out").values())

    def _kill_after(self, seconds):
        time.sleep(seconds)
        self._last_killed = float("inf")
        self.kill()
        self._last_killed = time.monotonic()
        self.kills += 1

    def _wait_for_replies(self, count, senders):
        self._sending.set()
        due = len(self.replies) + count
        wait_until(lambda: len(self.replies) >= due or any(each.done() for each in senders))

    def _send(self, seed):
        rng = random.Random(seed)
        with self._connect() as http:
            while self._sending.wait() and not self._stopping.is_set():
                # A shared first page would be served from a stale prefix cache.
                prompt = [7] * 16 + [rng.randrange(3, 200) for _ in range(rng.randrange(1, 20))]
                body = {"prompt": prompt, "max_tokens": rng.randrange(8, 48), "ignore_eos": True}
                body |= {"seed": rng.randrange(2**31), "logprobs": 0, "return_token_ids": True}
                newest, sent_at = len(self.fingerprints) - 1, time.monotonic()
                response = http.post("/v1/completions", json=body)
                if response.is_success:
                    self.replies.append((newest, _parts(prompt, response.json())))
                elif sent_at <= self._last_killed and "service_mismatch" in response.text:
                    self.cut_off += 1  # Its replica died, and the other no longer had its weights.
                else:
                    raise RuntimeError(f"{response.status_code} {response.text}")


def _parts(prompt, reply):
    (choice,) = reply["choices"]
    ids = choice["token_ids"]
    tokens = list(zip(ids, choice["logprobs"]["token_logprobs"], strict=True))
    changes = [(it["first_token"], it["system_fingerprint"]) for it in choice["fingerprints"] or []]
    starts = [(0, reply["system_fingerprint"]), *changes]
    ends = [start for start, _ in changes] + [len(ids)]
    return [
        (fingerprint, Part(prompt + ids[:start], reply["seed"], tokens[start:end]))
        for (start, fingerprint), end in zip(starts, ends, strict=True)
    ]


def _replays(client, part):
    options = {"seed": part.seed, "max_tokens": len(part.tokens), "ignore_eos": True}
    (choice,) = client.generate(part.context, **options).choices
    return [(token.id, token.logprob) for token in choice.tokens] == part.tokens


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--updates", type=int, default=50)
    parser.add_argument("--concurrency", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    flags = ["--replicas=2", "--allow-updates", "--kv-cache-tokens=2048", "--log-level=warning"]

    with tempfile.TemporaryDirectory() as root:
        checkpoints = write_checkpoints(root, given.updates, **SHAPE)
        with (
            serve(checkpoints[0], *flags) as stack,
            lockstep.Client(stack.tokenizer, stack.generator) as trainer,
        ):
            spared = {
                service: min(service_processes(stack, service).items())[1]
                for service in ("gateway", "generator")
            }
            megabytes = {service: [] for service in spared}

            def kill():
                max(service_processes(stack, "generator").items())[1].kill()

            def measure():
                for service, process in spared.items():
                    megabytes[service].append(process.memory_info().rss / 1e6)

            soak = UpdateSoak(stack.url, trainer, checkpoints, kill, given.seed)
            soak.run(given.concurrency, measure)
        problems = soak.verify(lambda folder: lockstep.LLM(folder, kv_cache_tokens=2048))

    continued = sum(len(parts) > 1 for _, parts in soak.replies)
    print(f"{given.updates} updates, {soak.kills} kills, {len(soak.replies)} replies")
    print(f"{continued} went on under new weights; {soak.cut_off} requests were cut off by a kill")
    for service, sizes in megabytes.items():
        fifths = [sizes[max(len(sizes) * fifth // 5 - 1, 0)] for fifth in range(1, 6)]
        print(f"{service}, MB after each fifth of the updates:", *(f"{it:.0f}" for it in fifths))
        if sizes[-1] > sizes[len(sizes) // 2] * (1 + MOST_GROWTH):
            problems.append(f"the {service}'s memory grew")
    for problem, count in Counter(problems).most_common(20):
        print(f"{count} × {problem}")
    sys.exit(f"{len(problems)} problems." if problems else 0)


if __name__ == "__main__":
    main()
