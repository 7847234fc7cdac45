"""What chaining blocks must not cost: memory for each layer, launches, or rows without logits."""

from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from benchmarks.shapes import RandomWeights
from lockstep_generator.kernels.interface import Kernels, Rows
from lockstep_generator.models.config import read_config
from lockstep_generator.models.decoder import Decoder
from tests.support.families import write_config


def allocated(config):
    """A model on kernels that only note their calls."""
    kernels = Mock(Kernels, device=torch.device("cpu"), logit_rows=4)
    kernels.new_activations.side_effect = lambda rows, width, _: torch.empty(rows, width)
    decoder = Decoder(kernels, config, RandomWeights(torch.float32, kernels.device))
    return kernels, decoder.allocate(pages=2, max_rows=9, max_length=32)


@pytest.mark.parametrize(("family", "buffers"), [("llama", 5), ("gemma3_text", 6)])
def test_layers_share_activations_and_each_has_its_own_cache(tmp_path, family, buffers):
    config = read_config(family, write_config(tmp_path, family))
    kernels, _ = allocated(replace(config, layers=config.layers * 3))
    assert kernels.new_activations.call_count == 2 * buffers  # For a pass, and for its logits.
    assert kernels.new_cache.call_count == 6


def test_the_last_layer_is_finished_only_for_the_rows_that_need_logits(tmp_path):
    kernels, model = allocated(read_config("llama", write_config(tmp_path, "llama")))
    mix, finish = ["rms_norm", "linear", "attention"], ["linear", "rms_norm", "linear", "linear"]

    kernels.reset_mock()
    model.forward(None, Rows(torch.zeros(7), torch.zeros(7)))
    assert [call[0] for call in kernels.method_calls] == ["embed", *mix, *finish, *mix]
    assert {len(call.args[0]) for call in kernels.linear.call_args_list} == {7}

    kernels.reset_mock()
    model.logits(torch.zeros(2), torch.empty(2, 211))
    assert [call[0] for call in kernels.method_calls] == ["pick", "pick", *finish, *mix[:2]]
    assert {len(call.args[0]) for call in kernels.linear.call_args_list} == {2}
