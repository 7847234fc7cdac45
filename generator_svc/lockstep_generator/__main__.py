"""`python -m lockstep_generator MODEL`"""

from lockstep._service.startup import run_command
from lockstep.settings import Settings


def run(settings: Settings) -> None:
    # Slow to import, so not before --help; and torch not before health answers.
    from lockstep._service.serving import loading

    with loading("lockstep.v1.GeneratorService", settings):
        import torch

        from lockstep_generator.server.process import load, serve

        torch.set_num_threads(1)  # Its idle threads would spin on the cores that the kernels use.
        engine, models = load(settings)
    serve(engine, models, settings)


if __name__ == "__main__":
    run_command("generator", run)
