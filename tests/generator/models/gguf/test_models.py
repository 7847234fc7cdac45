"""GGUF models agree with their originals, keep the promise, and mix with safetensors ones."""

import json
import random
import re

import gguf
import numpy as np
import pytest
import torch
from llguidance import grammar_from
from tokenizers import Tokenizer

from lockstep._service.gguf.model import GgufModel
from lockstep._service.gguf.tokenizer import build_tokenizer
from lockstep._service.gguf.vocabulary import GgufVocabulary
from lockstep._service.startup import StartupError
from lockstep_generator.data.request import Constraint, FinishReason, Request, Sampling
from lockstep_generator.grammars.vocabulary import Vocabulary
from lockstep_generator.models.formats.gguf.source import GgufSource
from tests.support.engines import random_ids, random_requests, run, run_one
from tests.support.gguf_files import (
    FIXTURES,
    QUANTIZED,
    Type,
    edited,
    random_blocks,
    read_gguf,
    tokenizer_metadata,
    write_gguf,
)
from tests.support.models import edit_weights, write_model
from tests.support.reference import reference
from tests.support.tokenizers import write_byte_level_tokenizer, write_sentencepiece_tokenizer

RECORDED = json.loads((FIXTURES / "logprobs.json").read_text())
LLAMA = str(FIXTURES / "llama.gguf")
# As in a Q4_K_M file. The other matrices are Q4_K.
MIXED = {"attn_v": "Q6_K", "ffn_down": "Q6_K", "token_embd": "Q6_K"}


def scored(engine, prompt):
    answer = run_one(engine, Request(tuple(prompt), max_tokens=0, prompt_logprobs=0))
    return torch.tensor([token.logprob for token in answer.prompt_tokens])


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("auto", 0.1)])
@pytest.mark.parametrize("family", RECORDED["logprobs"])
def test_a_file_from_the_converter_agrees_with_transformers(workshop, family, dtype, tolerance):
    engine = workshop.engine(model=str(FIXTURES / f"{family}.gguf"), dtype=dtype)
    errors = scored(engine, RECORDED["prompt"]) - torch.tensor(RECORDED["logprobs"][family])
    assert errors.abs().max() < tolerance


def write_twins(folder, kind_of):
    """A quantized Llama, and a float32 folder of the values that it stores."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_attention_heads": 4}
    write_model(folder, write_byte_level_tokenizer(folder) + 3, dtype=torch.float32, **sizes)
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2), {}

    def quantize(weights):
        for seed, (key, weight) in enumerate(weights.items()):
            name = names.get_name(key, try_suffixes=[".weight"])
            if weight.ndim == 1:
                tensors[name] = "F32", weight.numpy()
                continue
            kind = kind_of(name.split(".")[-2])
            rows = random_blocks(kind, *weight.shape, seed)
            weights[key] = torch.tensor(gguf.dequantize(rows, Type[kind]))
            if re.search("[qk]_proj", key):  # Rotary halves become adjacent pairs.
                rows = rows.reshape(-1, 2, 32, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)
            tensors[name] = kind, rows

    edit_weights(folder, quantize)
    keys = ["embedding_length", "feed_forward_length"]
    changes = {f"llama.{key}": 256 for key in keys} | {
        "llama.attention.layer_norm_rms_epsilon": 1e-5
    }
    keys = ["attention.key_length", "attention.value_length", "rope.dimension_count"]
    changes |= {f"llama.{key}": 64 for key in keys}
    return str(write_gguf(folder / "twin.gguf", read_gguf(LLAMA)[0] | changes, tensors)), str(
        folder
    )


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    return write_twins(tmp_path_factory.mktemp("twins"), lambda name: MIXED.get(name, "Q4_K"))


@pytest.mark.parametrize("kind", [*QUANTIZED, "mixed"])
def test_a_quantized_file_agrees_with_transformers_on_its_values(workshop, tmp_path, twins, kind):
    file, folder = twins if kind == "mixed" else write_twins(tmp_path, lambda _: kind)
    prompt = random_ids(random.Random(0), 60)
    rows = reference(folder)(torch.tensor([prompt])).logits[0].log_softmax(-1)
    expected = rows[range(len(prompt) - 1), prompt[1:]]
    assert expected.std() > 0.7
    assert (scored(workshop.engine(model=file), prompt) - expected).abs().mean() < 0.06


@pytest.mark.parametrize("model", [0, 1], ids=["GGUF target", "safetensors target"])
def test_a_batch_and_a_draft_of_the_other_format_move_no_bit(workshop, twins, model):
    requests = random_requests(random.Random(model), 8)
    alone = workshop.engine(model=twins[model], threads=1)
    engine = workshop.engine(model=twins[model], draft=twins[1 - model], speculate=3)
    expected = [run_one(alone, request).bits for request in requests]
    assert [answer.bits for answer in run(engine, requests)] == expected


def test_a_file_that_drafts_for_itself_is_loaded_once(workshop):
    models = workshop.models(model=LLAMA, draft=LLAMA, speculate=2)
    assert models.draft is models.target


def test_a_draft_of_another_vocabulary(workshop, tmp_path):
    tokens = read_gguf(LLAMA)[0]["tokenizer.ggml.tokens"]
    other = edited(tmp_path, metadata={"tokenizer.ggml.tokens": ["<other>", *tokens[1:]]})
    with pytest.raises(StartupError, match="has another tokenizer"):
        workshop.models(model=LLAMA, draft=str(other), speculate=2)


def test_a_grammar(workshop, twins):
    constraint = Constraint("regex", "Hello( the| world){2}[0-9]")
    request = Request((5, 6), Sampling(1), max_tokens=40, constraint=constraint)
    answer, names = run_one(workshop.engine(model=twins[0]), request), read_gguf(LLAMA)[0]
    text = "".join(names["tokenizer.ggml.tokens"][token] for token in answer.ids)
    assert re.fullmatch(r"Hello(Ġthe|Ġworld){2}[0-9](<\|im_end\|>)?", text)
    assert answer.finish_reason != FinishReason.LENGTH


@pytest.mark.parametrize(
    ("architecture", "adds_space"), [("llama", True), ("phi3", True), ("gemma3", False)]
)
def test_a_grammar_reads_a_sentencepiece_vocabulary(tmp_path, architecture, adds_space):
    size = write_sentencepiece_tokenizer(tmp_path)
    original = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    metadata = tokenizer_metadata(original, bos_token_id=1, add_space_prefix=adds_space)
    file = write_gguf(tmp_path / "a.gguf", metadata | {"general.architecture": architecture}, {})
    rebuilt = build_tokenizer(GgufVocabulary(GgufModel(file)))
    masks = []
    for tokenizer in (original, rebuilt):
        vocabulary = Vocabulary(tokenizer.to_str(), size, [2])
        masks.append(vocabulary.mask(vocabulary.matcher(grammar_from("regex", " (the|world)|😀"))))
    assert masks[0] == masks[1]
    assert int.from_bytes(masks[1], "little") >> original.token_to_id("▁the") & 1


def test_a_folder_of_files_needs_a_tag(workshop):
    with pytest.raises(StartupError, match=r"as in .*fixtures:Q4_K_M"):
        workshop.models(model=str(FIXTURES))


def test_the_fingerprint_follows_the_values_and_not_the_files(workshop, tmp_path):
    def fingerprint(**changes):
        return workshop.models(model=str(edited(tmp_path, **changes))).fingerprint

    own = workshop.models(model=LLAMA).fingerprint
    assert fingerprint(split_max_tensors=7, metadata={"general.name": "other"}) == own
    assert fingerprint(tensors={"output_norm.weight": ("F32", np.ones(16, "f4"))}) != own
    assert fingerprint(tensors={"rope_freqs.weight": None}) != own


def test_the_dtype_holds_every_unquantized_matrix(tmp_path, twins):
    def dtype(file, asked="auto"):
        return GgufSource("name", file).checkpoint(asked).dtype

    assert dtype(FIXTURES / "gpt2.gguf") == torch.bfloat16
    assert dtype(FIXTURES / "gpt2.gguf", "float16") == torch.float16
    assert dtype(tmp_path / twins[0]) == torch.float16
    half = "F16", np.ones((24, 16), "f2")
    assert dtype(edited(tmp_path, tensors={"blk.0.ffn_up.weight": half})) == torch.float32


def test_options_that_the_fixtures_lack(tmp_path):
    def described(family, tensors=(), **keys):
        architecture = "llama" if family == "mistral" else family.removesuffix("_text")
        keys = {f"{architecture}.{key.replace('__', '.')}": it for key, it in keys.items()}
        return GgufSource("name", edited(tmp_path, family, keys, tensors)).config

    def windows(config):
        return [layer.mixer.window for layer in config.layers]

    plain = described("mistral", expert_count=0, rope__scaling__type="none").rotary_frequencies
    assert described("mistral", rope__scale_linear=2.0).rotary_frequencies[0][1] == plain[0][1] / 2
    assert windows(described("mistral", attention__sliding_window=5)) == [5, 5]
    assert windows(described("phi3", attention__sliding_window=0)) == [None, None]
    assert windows(described("gemma3_text", attention__sliding_window=None)) == [None] * 6
    for pattern in (2, [True, False] * 3):
        gemma = described("gemma3_text", attention__sliding_window_pattern=pattern)
        assert windows(gemma) == [11, None] * 3


ONES = "F32", np.ones(4, "f4")


@pytest.mark.parametrize(
    ("metadata", "tensors", "cause"),
    [
        ({"general.architecture": "mamba"}, {}, "architecture 'mamba'"),
        ({"llama.expert_count": 8}, {}, "sets llama.expert_count"),
        ({"llama.final_logit_softcapping": 30.0}, {}, "sets llama.final_logit_softcapping"),
        ({"llama.rope.scaling.attn_factor": 1.2}, {}, "sets llama.rope.scaling.attn_factor"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "longrope rope scaling"),
        ({}, {"rope_factors_long.weight": ONES}, "longrope rope scaling"),
        ({"llama.rope.dimension_count": 4}, {}, "rope.dimension_count is not the size of a head"),
        ({"llama.attention.causal": False}, {}, "not causal"),
        ({"llama.attention.head_count": [4, 2]}, {}, "head_count that is not a single int"),
        ({"llama.attention.head_count": 0}, {}, "llama.attention.head_count is 0"),
        ({"llama.attention.head_count_kv": 3}, {}, "equal groups"),
        ({"llama.context_length": None}, {}, "lacks the key llama.context_length"),
        ({"llama.block_count": 2**30}, {}, "tensors for 1073741824 layers"),
        ({"llama.block_count": 3}, {}, "lacks the tensor blk.2."),
        ({"llama.block_count": 1}, {}, "has the tensor 'blk.1."),
        (
            {"llama.feed_forward_length": 32},
            {},
            "as [24, 16], where its metadata calls for [32, 16]",
        ),
        ({"tokenizer.ggml.pre": "falcon"}, {}, "pre-tokenizer 'falcon'"),
        ({}, {"output.bias": ONES}, "has the tensor 'output.bias'"),
        ({}, {"rope_freqs.weight": ("F32", np.ones(3, "f4"))}, "rope_freqs.weight does not fit"),
        (
            {},
            {"rope_freqs.weight": ("F32", np.zeros(4, "f4"))},
            "rope_freqs.weight is not positive",
        ),
    ],
)
def test_what_is_refused(workshop, tmp_path, metadata, tensors, cause):
    with pytest.raises(StartupError) as caught:
        workshop.models(model=str(edited(tmp_path, "llama", metadata, tensors)))
    assert cause in str(caught.value)
    assert "\n" not in str(caught.value)
