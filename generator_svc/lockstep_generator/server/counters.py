"""Counts what the engine has done since it started, for the metrics."""

from lockstep_generator.scheduling.sequence import Sequence, Update


class Counters:
    """The engine's thread writes; any may read."""

    def __init__(self) -> None:
        self.prompt_tokens = self.cached_tokens = self.generated_tokens = 0
        self.drafts = self.guesses = self.kept_guesses = 0
        self._counted: dict[Sequence, tuple[int, int]] = {}  # Its guesses, and those kept.

    def count(self, updates: list[Update]) -> None:
        for update in updates:
            sequence = update.sequence
            if sequence not in self._counted:
                self.prompt_tokens += sequence.prompt_length
                self.cached_tokens += sequence.cached_tokens or 0
            guesses, kept = self._counted.get(sequence, (0, 0))
            self._counted[sequence] = sequence.guesses, sequence.kept_guesses
            self.generated_tokens += len(update.tokens)
            self.drafts += sequence.guesses > guesses
            self.guesses += sequence.guesses - guesses
            self.kept_guesses += sequence.kept_guesses - kept

    def forget(self, sequence: Sequence) -> None:
        self._counted.pop(sequence, None)
