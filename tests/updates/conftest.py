import pytest

from benchmarks.update_soak import write_checkpoints
from tests.support.adapters import write_adapter
from tests.support.replicas import answer, replicas_of


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """Generators start on the first."""
    return write_checkpoints(tmp_path_factory.mktemp("checkpoints"), 3)


@pytest.fixture(scope="session")
def adapters(tmp_path_factory, checkpoints):
    """Two PEFT folders."""
    root = tmp_path_factory.mktemp("adapters")
    return [write_adapter(root / str(seed), checkpoints[0], seed) for seed in range(2)]


@pytest.fixture(scope="session")
def shared_replicas(checkpoints):
    with replicas_of(checkpoints[0]) as replicas:
        yield replicas


@pytest.fixture
def replicas(shared_replicas):
    with shared_replicas.session() as replicas:
        yield replicas


@pytest.fixture(scope="session")
def expected(shared_replicas, checkpoints):
    """What a fresh start on each checkpoint answers."""
    answers = []
    for folder in checkpoints:
        with shared_replicas.fresh(folder) as client:
            answers.append(answer(client))
    assert len({tuple(each.tokens) for each in answers}) == len(answers)
    return answers


@pytest.fixture
def only(replicas):
    return replicas.add().start()


@pytest.fixture
def pair(replicas):
    return replicas.add().start(), replicas.add().start()
