"""The last release's source beside this tree's, so that a benchmark can run the two in turn."""

import os
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

RELEASE = "005f77b215dc6db907a30e541a74caf8f0f7c42d"
ROOT = Path(__file__).resolve().parent.parent


def this_tree(root=ROOT):
    """An environment in which Python imports Lockstep from that folder."""
    folders = [root, *(root / it for it in ("generator_svc", "tokenizer_svc", "gateway"))]
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders)), "PYTHONSAFEPATH": "1"}


@contextmanager
def released_tree(revision=RELEASE):
    """The same for a commit of this clone."""
    archive = subprocess.check_output(["git", "archive", revision], cwd=ROOT)
    with tempfile.TemporaryDirectory(prefix="lockstep-release-") as folder:
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        yield this_tree(Path(folder))
