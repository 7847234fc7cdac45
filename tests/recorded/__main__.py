"""`python -m tests.recorded` records the answers again, once a version has been raised."""

import json
import sys
import tempfile
from pathlib import Path

from lockstep_generator.kernels import load_kernels
from tests.recorded import models, recording


def main():
    kernels, old = load_kernels("cpu"), recording.read()
    new = {"versions": recording.versions(kernels), "models": {}}
    for name in models.NAMES:
        with tempfile.TemporaryDirectory() as folder:
            new["models"][name] = recording.record(models.find(name, Path(folder)), kernels)
        if name in old["models"]:
            pair = old["models"][name], new["models"][name]
            if faults := recording.faults(*pair, old["versions"], new["versions"]):
                sys.exit(f"Nothing was recorded. For {name}, {faults[0]}.")
    recording.FILE.write_text(json.dumps(new, indent=1) + "\n", "utf-8")


if __name__ == "__main__":
    main()
