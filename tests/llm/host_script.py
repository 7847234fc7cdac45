"""A trainer's script, with no `__main__` guard, that exits while `LLM` is still generating."""

import gc
import json
import logging
import os
import random
import signal
import sys

import lockstep

LLM = lockstep.LLM
imported = sorted({"torch", "transformers", "lockstep_generator"} & sys.modules.keys())

import numpy as np  # noqa: E402
import torch  # noqa: E402
from transformers import AutoTokenizer  # noqa: E402, F401


def state():
    root = logging.getLogger()
    return {
        "signals": [signal.getsignal(it) for it in (signal.SIGINT, signal.SIGTERM)],
        "logging": (root.level, root.handlers[:], logging.getLogger("lockstep").level),
        "gc": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
        "switch interval": sys.getswitchinterval(),
        "torch": (torch.get_num_threads(), torch.is_grad_enabled(), torch.get_default_dtype()),
        "seeds": hash((random.getstate(), np.random.get_state()[1].tobytes())),
        "torch's seed": hash(torch.get_rng_state().numpy().tobytes()),
        **{f"${name}": value for name, value in os.environ.items()},
    }


torch.set_num_threads(3)
before = state()
llm = LLM(sys.argv[1], device="cpu")
llm.generate(["a", "b"], max_tokens=4)
after = state()
changed = {it: repr(after.get(it)) for it in before | after if before.get(it) != after.get(it)}
folder = os.path.dirname(llm.status().replicas[0].address.removeprefix("unix:"))  # noqa: PTH120
print(json.dumps({"imported": imported, "changed": changed, "folder": folder}))
unread = llm.stream("a", n=64, ignore_eos=True).__enter__()
sys.exit(7)
