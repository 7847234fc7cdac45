"""A generator service with no model: it says what a test tells it to, by the real contract."""

import asyncio
import itertools
import math
import random
import sys
import threading

import uvloop

from lockstep._service.serving import serve_until_signalled
from lockstep.errors import (
    ACCEPTED_HEADER,
    InvalidRequestError,
    LockstepError,
    MismatchError,
    UnavailableError,
    abort,
)
from lockstep.settings import Settings
from lockstep.v1 import generator_pb2 as pb
from lockstep.v1 import generator_pb2_grpc as rpc

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["GeneratorService"].full_name
MODEL = "scripted"
END_TOKEN = 2
MAX_MODEL_LEN = 8192
MAX_LOGPROBS = 20


class ScriptedGenerator(rpc.GeneratorServiceServicer):
    """Its attributes are the script. After the id i, ids rank in order from i + 1."""

    def __init__(self, vocab_size, vocabulary_hash=""):
        self.vocab_size = vocab_size
        self._vocabulary_hash = vocabulary_hash
        self._changed = threading.Condition()
        self.running = 0
        self.reset()

    def reset(self):
        self.fingerprint = "weights-1"
        self.vocabulary_hash = self._vocabulary_hash
        self.adapters = {}  # Each one's fingerprint, by its name.
        self.updates_after = {}  # After so many tokens, it goes on under this fingerprint.
        self.aborts_after = None  # Tokens before a sequence is cut off by a pause.
        self.says = None  # The ids to generate, over and over. None: seeded random ones.
        self.logprob_of_rank = lambda rank: -rank / 7
        self.message_sizes = lambda: itertools.repeat(1)
        self.refusal = lambda request: None
        self.cached_tokens = lambda request: 0
        self.pause_after = None  # Tokens before a pause that lasts until `resume`. 0: queued.
        self.failure = None  # Ends a sequence that resumes.
        self.breaks_after = None  # Messages in each call, before it ends with `breakage`.
        self.breakage = UnavailableError("Gone.")
        self.weights = {}  # None for a release from before updates.
        self.load = pb.Load()
        self.totals = pb.Totals()
        self.requests = []
        self.seconds_left = []  # Each call's deadline.
        self.cancelled = 0
        self._resumed = asyncio.Event()

    def register(self, server):
        self._loop = asyncio.get_running_loop()
        rpc.add_GeneratorServiceServicer_to_server(self, server)

    def resume(self):
        self._loop.call_soon_threadsafe(self._resumed.set)

    def wait_until(self, running, cancelled=None):
        """Blocks another thread until that many sequences are running and were cancelled."""
        with self._changed:
            reached = self._changed.wait_for(
                lambda: self.running == running and cancelled in (None, self.cancelled), 30
            )
        assert reached, f"{self.running} sequences are running, {self.cancelled} were cancelled"

    async def GetInfo(self, request, context):
        return pb.GeneratorServiceGetInfoResponse(
            model=MODEL,
            fingerprint=self.fingerprint,
            vocabulary_hash=self.vocabulary_hash,
            vocab_size=self.vocab_size,
            end_token_ids=[END_TOKEN],
            max_model_len=MAX_MODEL_LEN,
            max_logprobs=MAX_LOGPROBS,
            backend="script",
            load=self.load,
            totals=self.totals,
            weights=self.weights,
            adapters=[{"name": name, "fingerprint": it} for name, it in self.adapters.items()],
        )

    async def Generate(self, request, context):
        self.requests.append(request)
        self.seconds_left.append(context.time_remaining())
        if error := self.refusal(request) or self._fault(request):
            await abort(context, error)
        self._count(running=1)
        try:
            await context.send_initial_metadata(((ACCEPTED_HEADER, "1"),))
            sent = 0
            for count, message in enumerate(self._messages(request)):
                if count == self.breaks_after:
                    raise self.breakage
                if self.pause_after is not None and sent >= self.pause_after:
                    await self._resumed.wait()
                    if self.failure:
                        raise self.failure
                if sent == self.aborts_after:
                    finish = pb.Finish(reason=pb.FINISH_REASON_ABORT)
                    await context.write(pb.GenerateResponse(finish=finish))
                    return
                if sent in self.updates_after:
                    message.fingerprint = self.fingerprint = self.updates_after[sent]
                await context.write(message)
                sent += len(message.tokens)
        except LockstepError as error:
            await abort(context, error)
        except asyncio.CancelledError:
            self._count(cancelled=1)
            raise
        finally:
            self._count(running=-1)

    def _count(self, running=0, cancelled=0):
        with self._changed:
            self.running += running
            self.cancelled += cancelled
            self._changed.notify_all()

    def _fault(self, request):
        """The refusals whose fields a client has to rename or act on."""
        fingerprint = self.adapters.get(request.adapter, self.fingerprint)
        if request.resume.fingerprint not in ("", fingerprint):
            return MismatchError("This generator has another fingerprint.", "resume")
        if (asked := len(request.prompt_ids) + request.max_tokens) > MAX_MODEL_LEN:
            param = "prompt_ids" if len(request.prompt_ids) > MAX_MODEL_LEN else "max_tokens"
            message = f"This model's maximum context length is {MAX_MODEL_LEN}, not {asked}."
            return InvalidRequestError(message, param)
        ids = {
            "prompt_ids": request.prompt_ids,
            "stop_token_ids": request.stop_token_ids,
            "logit_bias": request.sampling.logit_bias,
        }
        for param, values in ids.items():
            if max(values, default=0) >= self.vocab_size:
                return InvalidRequestError(f"{param} holds the unknown id {max(values)}.", param)
        for param in ("prompt_logprobs", "logprobs"):
            if getattr(request, param) > MAX_LOGPROBS:
                message = f"{param} is over {MAX_LOGPROBS} (--max-logprobs)."
                return InvalidRequestError(message, param)
        return None

    def _messages(self, request):
        start = pb.Start(
            seed=request.sampling.seed,
            fingerprint=self.fingerprint,
            cached_tokens=self.cached_tokens(request),
        )
        message = pb.GenerateResponse(start=start)
        if request.HasField("prompt_logprobs"):
            unscored = request.prompt_ids[request.resume.prompt_rows :]
            for previous, token in itertools.pairwise(unscored):
                self._score(message.prompt_tokens, previous, token, request.prompt_logprobs)
                if len(message.prompt_tokens) == 100:
                    yield message
                    message = pb.GenerateResponse()
        output, reason = self._output(request)
        sizes = self.message_sizes()
        room = next(sizes)
        resumed = len(request.resume.output_ids)
        assert request.resume.output_ids == output[:resumed]
        pairs = itertools.pairwise([request.prompt_ids[-1], *output][resumed:])
        for at, (previous, token) in enumerate(pairs, resumed):
            if room == 0:
                yield message
                message, room = pb.GenerateResponse(), next(sizes)
            self._score(message.tokens, previous, token, request.logprobs, drafted=token % 2 == 1)
            message.tokens[-1].predicted = request.prediction_ids[at : at + 1] == [token]
            room -= 1
        message.finish.reason = reason
        message.finish.prompt_tokens = len(request.prompt_ids)
        message.finish.output_tokens = len(output)
        yield message

    def _output(self, request):
        if self.says is None:
            rng = random.Random(
                f"{request.sampling.seed} {request.sample_index} {request.prompt_ids}"
            )
            source = iter(lambda: rng.randrange(self.vocab_size), None)
        else:
            source = itertools.cycle(self.says)
        room = MAX_MODEL_LEN - len(request.prompt_ids)
        stop_tokens = set(request.stop_token_ids)
        output = []
        for token in itertools.islice(
            source, request.max_tokens if request.HasField("max_tokens") else room
        ):
            output.append(token)
            if token in stop_tokens:
                return output, pb.FINISH_REASON_STOP_TOKEN
            if token == END_TOKEN and not request.ignore_eos:
                return output, pb.FINISH_REASON_END_TOKEN
        return output, pb.FINISH_REASON_LENGTH

    def _score(self, tokens, previous, token, k, drafted=False):
        rank = (token - previous - 1) % self.vocab_size + 1
        row = tokens.add(id=token, logprob=self.logprob_of_rank(rank), rank=rank, drafted=drafted)
        for rank in range(1, k + 1):
            row.top_ids.append((previous + rank) % self.vocab_size)
            row.top_logprobs.append(self.logprob_of_rank(rank))


def only_the_best_is_possible(rank):
    return 0.0 if rank == 1 else -math.inf


if __name__ == "__main__":  # python -m tests.support.scripted PORT VOCAB_SIZE ID...
    port, vocab_size, *says = map(int, sys.argv[1:])
    generator = ScriptedGenerator(vocab_size)
    generator.says = says
    uvloop.run(serve_until_signalled(SERVICE_NAME, generator.register, Settings(port=port)))
