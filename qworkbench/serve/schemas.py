"""What each route's body may hold. Limits that depend on the model are checked in `model`."""

import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from qworkbench.core.errors import SettingError
from qworkbench.core.files import json_decoder, json_error
from qworkbench.inference.logits_processors import STRONGEST

MOST_ANSWERS = 8
MOST_LOGPROBS = 20

Count = Annotated[int, Field(ge=1)]
Answers = Annotated[int, Field(ge=1, le=MOST_ANSWERS)]
Logprobs = Annotated[int, Field(ge=0, le=MOST_LOGPROBS)]
Strength = Annotated[float, Field(ge=0, le=STRONGEST)]
Factor = Annotated[float, Field(ge=1, le=STRONGEST)]
TokenKey = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]


class Schema(BaseModel):
    """A field that is null counts as absent, and an unknown one is kept, to be named in a notice."""

    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)
    refused: ClassVar[Mapping[str, Sequence[Any]]] = {}  # what we cannot do, each with the values that ask for nothing

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for key, harmless in cls.refused.items():
            if given.get(key) and given[key] not in harmless:
                raise SettingError(f"This server cannot honour {key}.", "Leave it out.")
        kept = {key: value for key, value in given.items() if value is not None and key not in cls.refused}
        # JSON has one kind of number.
        return kept | {
            key: int(value) for key, value in kept.items() if isinstance(value, float) and value.is_integer()
        }

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            record = json_decoder("The body").decode(text)
            json.dumps(record, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            raise SettingError("The body escapes half of a character.", "Send both of its surrogates.") from None
        except (RecursionError, ValueError) as error:
            raise SettingError(json_error(error, "The body").cause, "Send one JSON object.") from None
        try:
            return cls.model_validate(record)
        except ValidationError as errors:
            fault = errors.errors()[0]
        name = next((part for part in reversed(fault["loc"]) if str(part).isidentifier()), "The body")
        if fault["type"] == "value_error":
            raise fault["ctx"]["error"]
        if fault["type"] == "model_type":
            raise SettingError(f"{name} is not a JSON object.", 'Write it as {"name": value, ...}.')
        cause = f"The request has no {name}." if fault["type"] == "missing" else f"{name} cannot be {fault['input']!r}."
        raise SettingError(cause, f"{fault['msg']}.")

    @property
    def unknown(self) -> list[str]:
        inner = (key for _, value in self if isinstance(value, Schema) for key in value.unknown)
        return [*(self.model_extra or ()), *inner]


class Sampled(Schema):
    """Both dialects have these."""

    top_p: float = Field(default=1, ge=0, le=1)
    top_k: int = Field(default=-1, ge=-1)
    seed: int = Field(default=-1, ge=-(2**63), le=2**64)  # -1 asks for a random one
    best_of: Answers | None = None
    ignore_eos: bool = False


class Parameters(Sampled):
    refused = dict.fromkeys(["regular_constraint", "guided_grammar", "guided_json"], ())

    do_sample: bool = False
    temperature: Strength = 1
    repetition_penalty: Factor = 1
    presence_penalty: Strength = 0
    frequency_penalty: Strength = 0
    input_penalty: bool = False
    max_new_tokens: Count | None = None
    min_new_tokens: Count = 1
    exponential_decay_length_penalty: tuple[Annotated[int, Field(ge=0)], Factor] = Field(default=(1, 1), strict=False)
    stop_sequences: Any = ()
    allowed_token_ids: list[int] = Field(default_factory=list)
    n: Answers | None = None
    return_details: bool = False
    add_special_tokens: bool = True
    skip_special_tokens: bool = True
    print_eos_token: bool = False


class Media(Schema):
    refused = dict.fromkeys(["images", "audios"], ())


class GenerateBody(Schema):
    inputs: Any = None
    stream: bool = False
    parameters: Parameters = Parameters()
    multimodal_params: Media = Media()


class StreamOptions(Schema):
    include_usage: bool = False


class OpenAIBody(Sampled):
    refused = {
        **dict.fromkeys(["functions", "audio", "web_search_options", "suffix"], ()),
        "function_call": ("none", "auto"),
        "response_format": [{"type": "text"}],
        "modalities": [["text"]],
    }

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: Count | None = None
    n: Answers = 1
    temperature: float = Field(default=1, ge=0, le=2)
    repetition_penalty: float = Field(default=1, ge=1 / STRONGEST, le=STRONGEST)
    presence_penalty: float = Field(default=0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0, ge=-2, le=2)
    logit_bias: dict[TokenKey, Annotated[float, Field(ge=-100, le=100)]] = Field(default_factory=dict)
    stop: Any = ()
    tool_choice: Literal["auto", "none"] = "auto"


class ChatBody(OpenAIBody):
    messages: list[dict[str, Any]]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Logprobs = 0
    tools: Any = None
    enable_thinking: Any = None
    reasoning_effort: Any = None
    chat_template_kwargs: Any = None


class TextBody(OpenAIBody):
    refused = {**OpenAIBody.refused, "tools": ()}

    prompt: Any = None
    max_tokens: Annotated[int, Field(ge=0)] | None = None  # 0 asks only for the echo
    echo: bool = False
    logprobs: Logprobs | None = None
