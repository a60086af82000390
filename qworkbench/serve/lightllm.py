"""LightLLM's `/generate` and `/generate_stream`. The prompt is used as it is, with no chat template."""

import json
from collections.abc import Sequence
from typing import Any

from qworkbench.core.errors import SettingError, whole_number
from qworkbench.inference.completion import Completion, Token
from qworkbench.inference.generation import Sampling
from qworkbench.inference.logits_processors import LogitsProcessors
from qworkbench.serve.model import Exchange, Served, repeated, sampling_of
from qworkbench.serve.schemas import GenerateBody, Parameters

SAMPLED = ("temperature", "top_p", "top_k")
PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")


class Generate(Exchange):
    schema = GenerateBody

    def __init__(self, served: Served, body: GenerateBody, streams: bool | None = False) -> None:
        """With `streams` None, the body says which."""
        self.streams = body.stream if streams is None else streams
        asked = body.parameters.model_fields_set
        # As in LightLLM, the model's generation_config.json comes before the server's defaults.
        usual = served.loaded.model.generation_config.to_dict()
        unasked = {"do_sample", *SAMPLED, *PENALTIES} - asked
        given = body.parameters.model_copy(update={key: usual[key] for key in unasked if usual.get(key) is not None})
        self.ignored = [
            f"{key} (do_sample is false)" for key in (*SAMPLED, "seed") if key in asked and not given.do_sample
        ]
        self.ignored += ["stream"] if body.stream and not self.streams else []
        self._prompt = served.prompt_ids("inputs", body.inputs, given.add_special_tokens)
        self._special = {*served.loaded.tokenizer.all_special_ids}
        self._details = given.return_details

        count = given.n or given.best_of or 1
        if count != (given.best_of or count):
            raise SettingError("n and best_of differ, and answers are not ranked.", "Give only one of them.")
        if self.streams and count > 1:
            raise SettingError("A stream holds one answer.", "Leave out n and best_of, or use /generate.")
        completion = Completion(
            self._prompt,
            _sampling(served, given, self._prompt),
            **served.stops("stop_sequences", given.stop_sequences),
            ignores_stop_token=given.ignore_eos,
            shows_stop_token=given.print_eos_token,
            shows_special_tokens=not given.skip_special_tokens,
            rivals=0 if self.streams or self._details else None,
        )
        self.completions = repeated(completion, count)

    def whole(self, answers: Sequence[Sequence[Token]]) -> dict[str, Any]:
        each: dict[str, list[Any]] = {
            "count_output_tokens": [len(tokens) for tokens in answers],
            "finish_reason": [tokens[-1].finish for tokens in answers],
        }
        if self._details:
            each["tokens"] = [[self._token(token, n) for n, token in enumerate(tokens, 1)] for tokens in answers]
        return {
            "generated_text": ["".join(token.text for token in tokens) for tokens in answers],
            **{key: values if len(answers) > 1 else values[0] for key, values in each.items()},
            "prompt_tokens": len(self._prompt),
        }

    def events(self, answers: Sequence[Sequence[Token]], index: int) -> str:
        token = answers[index][-1]
        return _event(self._token(token, len(answers[index])), token.finish)

    @staticmethod
    def error(status: int, message: str) -> tuple[int, dict[str, Any]]:
        return 417 if status == 400 else status, {"message": message}

    def last_event(self, status: int, message: str) -> str:
        return _event(None, "error", message=message)

    def _token(self, token: Token, count: int) -> dict[str, Any]:
        return {
            "id": token.id,
            "text": token.text,
            "logprob": token.logprob,
            "special": token.id in self._special,
            "count_output_tokens": count,
            "prompt_tokens": len(self._prompt),
        }


def _event(token: dict[str, Any] | None, finish: str | None, **more: str) -> str:
    record = {"token": token, "generated_text": None, "finished": bool(finish), "finish_reason": finish}
    return f"data:{json.dumps({**record, 'details': None, **more})}\n\n"


def _sampling(served: Served, given: Parameters, prompt: Sequence[int]) -> Sampling:
    longest = served.new_tokens("max_new_tokens", given.max_new_tokens, prompt)
    processors = LogitsProcessors(
        repetition_penalty=max(1, given.repetition_penalty),
        presence_penalty=given.presence_penalty,
        frequency_penalty=given.frequency_penalty,
        counts_prompt=given.input_penalty,
        stop_after=whole_number("min_new_tokens", given.min_new_tokens, 1, longest),
        stop_growth=given.exponential_decay_length_penalty,
        allowed=tuple(served.token_ids("allowed_token_ids", given.allowed_token_ids)),
    )
    if given.do_sample:
        return sampling_of(given, longest, given.temperature, processors)
    return Sampling(longest, processors=processors)
