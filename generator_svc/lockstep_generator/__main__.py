"""`python -m lockstep_generator MODEL`"""

from contextlib import ExitStack

from lockstep._service.startup import run_command
from lockstep.settings import Settings
from lockstep_generator.ranks.place import assigned_place


def run(settings: Settings) -> None:
    # Slow to import, so not before --help; and torch not before health answers.
    from lockstep._service.serving import loading

    place = assigned_place(settings)
    with ExitStack() as resources, ExitStack() as while_loading:
        if not (place and place.rank):
            while_loading.enter_context(loading("lockstep.v1.GeneratorService", settings))
        import torch

        from lockstep_generator.server.process import load, serve, serve_as_follower

        torch.set_num_threads(1)  # Its idle threads would spin on the cores that the kernels use.
        if place and place.rank:
            serve_as_follower(settings, resources, place)
        else:
            engine, models = load(settings, resources, place=place)
            while_loading.close()
            serve(engine, models, settings)


if __name__ == "__main__":
    run_command("generator", run)
