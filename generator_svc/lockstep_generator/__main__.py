"""`python -m lockstep_generator MODEL`"""

from lockstep.settings import Settings
from lockstep.startup import run_command


def run(settings: Settings) -> None:
    # Slow to import, so not before --help; and torch not before health answers.
    from lockstep.serving import loading

    with loading("lockstep.v1.GeneratorService", settings):
        from lockstep_generator.server import load, serve

        engine, models = load(settings)
    serve(engine, models, settings)


if __name__ == "__main__":
    run_command("generator", run)
