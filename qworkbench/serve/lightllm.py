"""LightLLM's `/generate` and `/generate_stream`. The prompt is used as it is, with no chat template."""

import json
from collections.abc import Sequence
from typing import Any

from qworkbench.core.errors import SettingError, real_number, whole_number
from qworkbench.inference.completion import Completion, Token
from qworkbench.inference.generation import Sampling
from qworkbench.inference.logits_processors import STRONGEST, LogitsProcessors
from qworkbench.serve.fields import Fields
from qworkbench.serve.model import MOST_ANSWERS, Exchange, Served, repeated, seed_of, top_k_of

CONSTRAINTS = ("regular_constraint", "guided_grammar", "guided_json")
SAMPLED = ("temperature", "top_p", "top_k")


class Generate(Exchange):
    def __init__(self, served: Served, body: Fields, streams: bool | None = False) -> None:
        """With `streams` None, the body says which."""
        self.streams = body.switch("stream") if streams is None else streams
        given = body.within("parameters")
        given.refuse(dict.fromkeys(CONSTRAINTS, ()))
        body.within("multimodal_params").refuse({"images": (), "audios": ()})
        self._prompt = served.prompt_ids("inputs", body.take("inputs"), given.switch("add_special_tokens", True))
        self._special = {*served.loaded.tokenizer.all_special_ids}
        self._details = given.switch("return_details")

        best_of = given.whole("best_of", None, 1, MOST_ANSWERS)
        count = given.whole("n", best_of or 1, 1, MOST_ANSWERS)
        if count != (best_of or count):
            raise SettingError("n and best_of differ, and answers are not ranked.", "Give only one of them.")
        if self.streams and count > 1:
            raise SettingError("A stream holds one answer.", "Leave out n and best_of, or use /generate.")
        completion = Completion(
            self._prompt,
            _sampling(served, given, self._prompt),
            **served.stops(given, "stop_sequences"),
            ignores_stop_token=given.switch("ignore_eos"),
            shows_stop_token=given.switch("print_eos_token"),
            shows_special_tokens=not given.switch("skip_special_tokens", True),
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


def _sampling(served: Served, given: Fields, prompt: Sequence[int]) -> Sampling:
    def usual(key: str, default: Any) -> Any:
        """As in LightLLM, the model's generation_config.json comes before the server's defaults."""
        own = getattr(served.loaded.model.generation_config, key, None)
        return default if own is None else own

    longest = served.new_tokens("max_new_tokens", given.whole("max_new_tokens", None, 1), prompt)
    allowed = tuple(served.token_ids("allowed_token_ids", given.take("allowed_token_ids", [])))
    processors = LogitsProcessors(
        repetition_penalty=given.real("repetition_penalty", max(1, usual("repetition_penalty", 1)), 1, STRONGEST),
        presence_penalty=given.real("presence_penalty", usual("presence_penalty", 0), 0, STRONGEST),
        frequency_penalty=given.real("frequency_penalty", usual("frequency_penalty", 0), 0, STRONGEST),
        counts_prompt=given.switch("input_penalty"),
        stop_after=given.whole("min_new_tokens", 1, 1, longest),
        stop_growth=_growth(given.take("exponential_decay_length_penalty", [1, 1.0])),
        allowed=allowed,
    )
    idle = [key for key in SAMPLED if key in given.unread]
    sampled: dict[str, Any] = {
        "temperature": given.real("temperature", usual("temperature", 1), 0, STRONGEST),
        "top_p": given.real("top_p", usual("top_p", 1), 0, 1),
        "top_k": top_k_of(given, usual("top_k", -1)),
    }
    if given.switch("do_sample", usual("do_sample", False)):
        return Sampling(longest, seed=seed_of(given), processors=processors, **sampled)
    given.ignore(f"{key} (do_sample is false)" for key in idle)
    return Sampling(longest, processors=processors)


def _growth(given: Any) -> tuple[int, float]:
    name = "exponential_decay_length_penalty"
    if not isinstance(given, list) or len(given) != 2:
        raise SettingError(f"{name} cannot be {given!r}.", "Give a start and a factor, such as [20, 1.05].")
    return whole_number(f"{name}'s start", given[0], 0), real_number(f"{name}'s factor", given[1], 1, STRONGEST)
