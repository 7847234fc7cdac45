"""TRL's GRPO, with rollouts and logprobs from Lockstep."""

from collections import Counter
from typing import Any

import torch
import xxhash
from torch import Tensor, nn
from trl import GRPOConfig, GRPOTrainer

from lockstep.client import Client
from lockstep.errors import InvalidRequestError
from lockstep.training._forward import replacing_layer_outputs, with_values
from lockstep.training._logprobs import right_padded
from lockstep.training._rollouts import sample_rollouts
from lockstep.training._traces import fetch_trace

__all__ = ["LockstepGRPOTrainer"]

_OTHER_SAMPLER = "Lockstep generates the rollouts"
_OTHER_POLICY = "the loss would be of another distribution than the one that was sampled"
# Each setting of GRPOConfig that must be off: its values that mean so, and why.
_REFUSED: dict[str, tuple[tuple[Any, ...], str]] = {
    "use_vllm": ((False,), _OTHER_SAMPLER),
    "use_transformers_continuous_batching": ((False,), _OTHER_SAMPLER),
    "cache_implementation": ((None,), _OTHER_SAMPLER),
    "generation_kwargs": ((None, {}), _OTHER_SAMPLER),
    "vllm_structured_outputs_regex": ((None,), _OTHER_POLICY),
    "top_p": ((1.0,), _OTHER_POLICY),
    "top_k": ((0, -1, None), _OTHER_POLICY),
    "min_p": ((None, 0.0), _OTHER_POLICY),
    "repetition_penalty": ((1.0,), _OTHER_POLICY),
    "neftune_noise_alpha": ((None,), "the server adds no noise to the embeddings"),
    "torch_compile": ((False,), "each pass replaces the layers' outputs"),
    "deepspeed": ((None,), "the trainer must hold whole weights"),
    "fsdp": ((None, False, "", []), "the trainer must hold whole weights"),
    "world_size": ((1,), "only one process may update the server"),
}


class LockstepGRPOTrainer(GRPOTrainer):
    """Takes `GRPOTrainer`'s arguments, and `llm`: an `LLM` or a `Client` that serves the model."""

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: GRPOConfig | None = None,
        *others: Any,
        llm: Client,
        **options: Any,
    ) -> None:
        if args is not None:
            _check_settings(args)  # Before TRL acts on any, as by starting vLLM.
        super().__init__(model, reward_funcs, args, *others, **options)
        _check_settings(self.args)
        if self.rollout_func is not None:
            raise _refusal("rollout_func", _OTHER_SAMPLER)
        self.llm = llm
        self._rollouts_by_step = Counter[int]()
        self._policy_logprobs = torch.empty(0)  # Of the latest pass.

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._rollouts_by_step.clear()
        return super().train(*args, **kwargs)

    def _generate_single_turn(
        self, prompt_ids: list[list[int]], images: Any, *_: Any, **__: Any
    ) -> tuple[list[list[int]], list[list[float]], None]:
        if images is not None:
            raise _refusal("images", "Lockstep serves text only")
        choices = sample_rollouts(
            self.llm,
            self.model,
            prompt_ids,
            seed=self._next_seed(),
            temperature=self.temperature,
            max_tokens=self.max_completion_length,
            # TRL finds the truncated completions by its own list of end tokens.
            ignore_eos=True,
            stop_token_ids=self.eos_token_ids,
            logprobs_mode="processed",
        )
        ids = [[token.id for token in choice.tokens] for choice in choices]
        return ids, [[token.logprob for token in choice.tokens] for choice in choices], None

    def _next_seed(self) -> int:
        """It depends only on what a checkpoint restores. Every evaluation has the same one."""
        position: tuple[int, ...] = ()
        if self.model.training:
            step = self.state.global_step
            position = step, self._rollouts_by_step[step]
            self._rollouts_by_step[step] += 1
        return xxhash.xxh3_64_intdigest(repr((self.args.seed, position)).encode()) >> 1

    def _get_per_token_logps_and_entropies(
        self,
        model: nn.Module,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        **options: Any,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Of the last `logits_to_keep` columns: [sequences, logits_to_keep], with 0 for padding."""
        own_pass = super()._get_per_token_logps_and_entropies
        if model is self.ref_model:  # The server holds one set of base weights: the policy's.
            return own_pass(  # type: ignore[no-any-return]
                model, input_ids, attention_mask, logits_to_keep, batch_size, **options
            )

        # TRL pads prompts on the left, which shifts positions. The server sees no padding.
        real = attention_mask.bool()
        sequences = [ids[kept].tolist() for ids, kept in zip(input_ids, real, strict=True)]
        # A masked completion can leave a prompt of one token, which is too short to trace.
        sequences = [ids if len(ids) > 1 else ids * 2 for ids in sequences]
        logprobs_only = not (torch.is_grad_enabled() or options.get("compute_entropy"))
        trace = fetch_trace(self.llm, model, sequences, self.temperature, logprobs_only)

        # Padded on the right, the batch needs scores from the end of its shortest prompt on.
        ids = right_padded(sequences, input_ids.device)
        first = min(int(real[:, :-logits_to_keep].sum(1).min()), ids.shape[1] - 1)
        logprobs, entropies = trace.logprobs[:, first - 1 : -1].to(ids.device), None
        if trace.layer_outputs is not None:
            mask = right_padded([[1] * len(each) for each in sequences], ids.device)
            with replacing_layer_outputs(model, trace.layer_outputs, trace.routing(ids.shape[1])):
                own, entropies, _ = own_pass(model, ids, mask, ids.shape[1] - first, **options)
            logprobs = with_values(own.float(), logprobs)

        def in_trl_columns(values: Tensor) -> Tensor:
            positions = (real.cumsum(1) - 1)[:, -logits_to_keep:]
            moved = values.gather(1, (positions - first).clamp(min=0))
            return moved.masked_fill(~real[:, -logits_to_keep:], 0)

        logprobs = in_trl_columns(logprobs)
        self._policy_logprobs = logprobs.detach()
        return logprobs, None if entropies is None else in_trl_columns(entropies), None

    def _compute_loss(self, model: nn.Module, inputs: dict[str, Tensor]) -> Tensor:
        """Also logs the gap to the rollouts' logprobs, under the name that TRL uses for vLLM's."""
        loss: Tensor = super()._compute_loss(model, inputs)
        logprobs = inputs.get("old_per_token_logps", self._policy_logprobs)
        sampled = inputs["completion_mask"] * inputs.get("tool_mask", 1)
        gap = ((logprobs - inputs["sampling_per_token_logps"]) * sampled).abs().max()
        mode = "train" if self.model.training else "eval"
        self._metrics[mode]["sampling/sampling_logp_difference/max"].append(gap.item())
        return loss


def _check_settings(args: GRPOConfig) -> None:
    for name, (off, reason) in _REFUSED.items():
        if (value := getattr(args, name)) not in off:
            raise _refusal(name, reason, f"={value!r}")


def _refusal(name: str, reason: str, value: str = "") -> InvalidRequestError:
    return InvalidRequestError(f"LockstepGRPOTrainer cannot take {name}{value}: {reason}.", name)
