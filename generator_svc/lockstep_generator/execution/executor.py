"""Runs a step's chunks through the target, and samples and scores the rows that call for it."""

from itertools import islice

import torch
from torch import Tensor

from lockstep._service.hub import first_line
from lockstep_generator.data.request import Token
from lockstep_generator.execution.failures import DeviceLostError
from lockstep_generator.execution.runner import LOGIT_ROWS, Batch, ModelRunner, in_pieces
from lockstep_generator.execution.transfer import Upload, download
from lockstep_generator.kernels.interface import Scores
from lockstep_generator.scheduling.sequence import Chunk

# A row's results lie side by side as 32-bit words, so that a step's come back together.
_ID, _FOLLOWING, _RANK, _LOGPROB = range(4)


class Executor:
    def __init__(self, target: ModelRunner, max_logprobs: int) -> None:
        self._target = target
        device, rows = target.kernels.device, target.max_rows
        self._alternatives = Upload(target.kernels, 1, rows)
        self._columns = torch.zeros(4, rows, dtype=torch.int32, device=device)
        self._tops = torch.zeros(2, rows, max(1, max_logprobs), dtype=torch.int32, device=device)
        self._leads = torch.zeros(LOGIT_ROWS, device=device)

    def run(self, chunks: list[Chunk]) -> list[tuple[list[Token], list[Token]]]:
        """For each chunk, the scores of its prompt tokens and a sample at each sampling row."""
        batch = Batch()
        sampling: dict[int, int] = {}  # How many alternatives, by row.
        scoring: dict[int, int] = {}
        for chunk in chunks:
            request, shift = chunk.sequence.request, batch.add(chunk.sequence.slot, chunk.rows)
            sampling |= {at + shift: request.logprobs for at in chunk.sampling_rows}
            scoring |= {at + shift: request.prompt_logprobs or 0 for at in chunk.scoring_rows}
        self._target.seating.bind(
            (chunk.sequence.slot, chunk.end - 1, grammar.masks[: len(chunk.sampling_rows)])
            for chunk in chunks
            if (grammar := chunk.sequence.grammar)
        )
        self._target.forward(batch)

        alternatives = [*sampling.values(), *scoring.values()]
        self._alternatives.write(alternatives)
        for index, piece in enumerate(in_pieces([*sampling, *scoring])):
            self._judge(piece, index * LOGIT_ROWS, len(sampling))
        tokens, following = self._read(alternatives)

        samples, scores = iter(zip(tokens, following, strict=True)), iter(tokens[len(sampling) :])
        return [
            (
                list(islice(scores, len(chunk.scoring_rows))),
                [
                    token._replace(drafted=True)
                    if at < chunk.guesses and token.id == guess
                    else token
                    for at, (token, guess) in enumerate(islice(samples, len(chunk.sampling_rows)))
                ],
            )
            for chunk in chunks
        ]

    def check_device(self) -> None:
        """After some faults, such as a bad address, CUDA fails every later call of the process."""
        try:
            download(self._leads)
        except torch.AcceleratorError as error:
            raise DeviceLostError(f"The GPU has failed ({first_line(error)}).") from error

    def _judge(self, picks: list[int], first: int, sampled: int) -> None:
        """Fill in the results from `first` on. Those before `sampled` are of sampled tokens."""
        kernels, slots = self._target.kernels, self._target.seating.slots
        here = slice(first, first + len(picks))
        logits, rows = self._target.logits(picks)
        ids, following, ranks, logprobs = self._columns[:, here]
        ids.copy_(following.copy_(slots.tokens[rows.slots, rows.positions + 1]))
        if (count := min(len(picks), sampled - first)) > 0:
            kernels.sample(logits[:count], slots, rows[:count], ids, self._leads)
        top_ids, top_logprobs = self._tops[:, here]
        out = Scores(_real(logprobs), ranks, top_ids, _real(top_logprobs))
        kernels.score(logits, ids, self._alternatives.tensor[0, here], out)

    def _read(self, alternatives: list[int]) -> tuple[list[Token], list[int]]:
        """Each row's token, and the one that followed the row in its slot."""
        count, most = len(alternatives), max(alternatives, default=0)
        results = download(self._columns, self._tops[:, :count, :most])
        columns, tops = results[0].numpy()[:, :count], results[1].numpy()
        ids, following, ranks = columns[:_LOGPROB].tolist()
        logprobs = columns[_LOGPROB].view("float32").tolist()
        top_ids, top_logprobs = tops[0].tolist(), tops[1].view("float32").tolist()
        tokens = [
            Token(ids[row], logprobs[row], ranks[row], top_ids[row][:k], top_logprobs[row][:k])
            for row, k in enumerate(alternatives)
        ]
        return tokens, following


def _real(words: Tensor) -> Tensor:
    return words.view(torch.float32)
