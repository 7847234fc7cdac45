"""`python -m lockstep_generator MODEL`"""

from lockstep.settings import Settings
from lockstep.startup import run_command


def run(settings: Settings) -> None:
    from lockstep_generator.server import serve  # Slow to import, so not before --help.

    serve(settings)


if __name__ == "__main__":
    run_command("generator", run)
