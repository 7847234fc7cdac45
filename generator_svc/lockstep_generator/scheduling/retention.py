"""What a model's layers retain of a sequence, beside the pages that all its tokens have."""

from lockstep_generator.data.slots import Array
from lockstep_generator.scheduling.pages import Page
from lockstep_generator.scheduling.sequence import Sequence
from lockstep_generator.scheduling.step import Step


class Retention:
    """Nothing, for full attention. Sliding and recurrent layers each have a subclass."""

    def resume_at(self, sequence: Sequence, pages: list[Page], cached: int) -> int:
        """The last position, up to `cached`, from which a sequence with these pages can go on."""
        return cached

    def start(self, sequence: Sequence, computed: int, cached: int) -> None:
        """It has just got its slot, and goes on from `computed`."""

    def awaited(self, computed: int, cached: int) -> int | None:
        """The page at whose end it would go on, if another sequence got there first."""
        return None

    def promised(self, sequence: Sequence) -> list[bytes]:
        """The keys of such pages that this running sequence is on its way to."""
        return []

    def schedule(self, slots: Array, counts: Array) -> Array:
        """How many of so many known tokens each slot may take in the next step."""
        return counts

    def prepare(self, step: Step) -> None:
        """The step has its guesses, and is about to be launched."""

    def commit(self, step: Step, valid: Array) -> None:
        """The table has the step's results. Chunks that are not `valid` have ended or failed."""

    def release(self, sequence: Sequence) -> None:
        """It is about to lose its slot and its pages."""

    def recover(self) -> None:
        """A step has failed, at any point."""
