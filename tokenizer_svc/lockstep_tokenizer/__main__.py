"""`python -m lockstep_tokenizer MODEL`."""

import os
import sys

from lockstep._service.garbage import calm_collector, unmap_large_blocks
from lockstep._service.signals import exit_soon
from lockstep._service.startup import run_command
from lockstep.settings import Settings


def run(settings: Settings) -> None:
    # transformers imports torch wherever it finds it: seconds, and hundreds of megabytes.
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    # Texts are encoded one a call, so the library's thread pool would only spin.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    # While a worker thread is busy, the event loop waits this long each time it wants the GIL.
    sys.setswitchinterval(0.0005)
    unmap_large_blocks()

    import uvloop

    from lockstep._service.serving import loading, serve_until_signalled

    with loading("lockstep.v1.TokenizerService", settings):
        from lockstep_tokenizer.service import SERVICE_NAME, TokenizerService

        service = TokenizerService.load(settings)
    calm_collector()
    uvloop.run(serve_until_signalled(SERVICE_NAME, service.register, settings, service.watch))
    exit_soon()


if __name__ == "__main__":
    run_command("tokenizer", run)
