"""lm-eval's `HFLM`, with its greedy replies written by our engine. Import it only if the harness is installed."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from lm_eval.models.huggingface import HFLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.models.utils_hf import stop_sequences_criteria
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from qworkbench.inference.engine import MOST_AT_ONCE, Engine
from qworkbench.inference.generation import Sampling, configured_stop_ids
from qworkbench.inference.logits_processors import LogitsProcessors
from qworkbench.inference.request import Drawn, Request
from qworkbench.models.loaded import LoadedModel

# Of `generate`'s settings, those that the engine follows, or that change no greedy reply.
FOLLOWED = frozenset(
    {"until", "max_gen_toks", "repetition_penalty", "eos_token_id", "bos_token_id", "pad_token_id", "max_length"}
    | {"do_sample", "temperature", "top_p", "top_k", "min_p", "use_cache", "cache_implementation"}
    | {"output_attentions", "output_hidden_states", "transformers_version", "_from_model_config"}
)


class EngineLM(HFLM):
    """The harness still cuts prompts to length and replies at their stops. `on_step` may raise, to stop the work."""

    batch_size_per_gpu: int

    def __init__(self, loaded: LoadedModel, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._loaded = loaded
        self._engine: Engine | None = None
        self.on_step: Callable[[], None] = lambda: None

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        with Engine(self._loaded, chunked=True) as engine:
            greedy = [each for each in requests if self._is_greedy(each.args[1]) and engine.decoder.path != "stock"]
            usual, self.batch_size_per_gpu, self._engine = self.batch_size_per_gpu, 4 * MOST_AT_ONCE, engine
            try:
                replies = self._by_request(greedy, disable_tqdm)
            finally:
                self.batch_size_per_gpu, self._engine = usual, None
        replies |= self._by_request([each for each in requests if id(each) not in replies], disable_tqdm)
        return [replies[id(each)] for each in requests]

    def _by_request(self, requests: list[Any], disable_tqdm: bool) -> dict[int, str]:
        replies = super().generate_until(requests, disable_tqdm) if requests else []
        return dict(zip(map(id, requests), replies, strict=True))

    def _is_greedy(self, given: dict[str, Any]) -> bool:
        asked, usual = normalize_gen_kwargs(given), self.model.generation_config.to_diff_dict()
        known = {*asked, *usual} <= FOLLOWED and not {"eos_token_id", "max_length"} & {*asked}
        return known and not asked["do_sample"]

    def _model_generate(self, context: Tensor, max_length: int, stop: list[str], **options: Any) -> Tensor:
        if (engine := self._engine) is None:
            return super()._model_generate(context, max_length, stop, **options)
        penalty = options.get("repetition_penalty", self.model.generation_config.repetition_penalty) or 1.0
        sampling = Sampling(max_length - context.shape[1], processors=LogitsProcessors(penalty, counts_prompt=True))
        stops, requests = configured_stop_ids(self._loaded), []
        for ids, mask in zip(context.cpu(), options["attention_mask"].bool().cpu(), strict=True):
            has_ended = stop_sequences_criteria(self.tokenizer, stop, 0, 1)
            requests.append(engine.add(_Until(ids[mask].tolist(), sampling, stops, has_ended)))
        while engine:
            engine.step_or_raise()
            self.on_step()
        written = [torch.tensor(request.written) for request in requests]
        return torch.cat([context.cpu(), pad_sequence(written, True, self.tokenizer.pad_token_id)], 1)


class _Until(Request):
    def __init__(self, prompt: Sequence[int], sampling: Sampling, stops: Sequence[int], has_ended: Any) -> None:
        super().__init__(prompt, sampling, stops)
        self._has_ended = has_ended

    def append(self, drawn: Drawn) -> None:
        super().append(drawn)
        if self._has_ended(torch.tensor([self.written]), None):
            self.finish = "stop"
