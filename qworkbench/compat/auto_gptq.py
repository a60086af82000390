"""AutoGPTQ's two classes. See docs/from-autogptq.md."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, NoReturn

import torch
from torch import nn
from transformers import PreTrainedModel

from qworkbench.compat.arguments import ignore, refuse, refuse_the_rest
from qworkbench.compat.pretrained import Where, float_study, save, saved_variant, source_of
from qworkbench.compat.recipe_fit import fitted
from qworkbench.core.errors import CheckpointError, SettingError, real_number, warn
from qworkbench.core.files import expanded, read_config, write_text
from qworkbench.formats.gptq import GPTQ
from qworkbench.models.loading.source import Source
from qworkbench.recipe import Recipe
from qworkbench.study import Study
from qworkbench.study.variant import Variant

__all__ = ["AutoGPTQForCausalLM", "BaseQuantizeConfig"]

CONFIG_FILE = GPTQ.config_file
SYNONYMS = {"w_bit": "bits", "q_group_size": "group_size"}
# AutoGPTQ's choices among its kernels, with their defaults.
KERNELS = {
    **dict.fromkeys(["use_triton", "use_tritonv2", "warmup_triton", "use_marlin", "use_qigen"], False),
    **dict.fromkeys(["inject_fused_attention", "inject_fused_mlp", "autotune_warmup_after_quantized"], False),
    **dict.fromkeys(["disable_exllama", "disable_exllamav2"], False),
    "use_cuda_fp16": True,
}


@dataclass
class BaseQuantizeConfig:
    bits: int = 4
    group_size: int = -1
    damp_percent: float = 0.01
    desc_act: bool = True
    static_groups: bool = False
    sym: bool = True
    true_sequential: bool = True
    quant_method: str = "gptq"
    checkpoint_format: str = "gptq"
    model_name_or_path: str | None = None
    model_file_base_name: str | None = None

    def __post_init__(self) -> None:
        if self.bits not in GPTQ.bits:
            raise SettingError(f"bits cannot be {self.bits!r}.", "Give 2, 3, 4 or 8.")
        if type(self.group_size) is not int or (self.group_size < 2 and self.group_size != -1):
            raise SettingError(f"group_size cannot be {self.group_size!r}.", "Give a size, or -1 for whole channels.")
        if real_number("damp_percent", self.damp_percent, 0, 1) in (0, 1):
            raise SettingError(f"damp_percent cannot be {self.damp_percent}.", "Give a number between 0 and 1.")
        for name in ("desc_act", "static_groups", "sym", "true_sequential"):
            if getattr(self, name) not in (True, False):
                raise SettingError(f"{name} cannot be {getattr(self, name)!r}.", "Give True or False.")
        refuse({"quant_method": self.quant_method}, {"quant_method": "gptq"})
        if self.checkpoint_format not in ("gptq", "gptq_v2"):
            raise SettingError(f"The checkpoint_format {self.checkpoint_format!r} is not known here.", "Give 'gptq'.")

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def save_pretrained(self, save_dir: Where) -> None:
        """A checkpoint's own file is left alone, since it has to match the weights beside it."""
        if any(expanded(save_dir).glob("*.safetensors")) and (expanded(save_dir) / CONFIG_FILE).exists():
            warn([f"{save_dir} has its checkpoint's {CONFIG_FILE} already, and that is kept."])
        else:
            write_text(expanded(save_dir) / CONFIG_FILE, json.dumps(self.to_dict(), indent=2) + "\n", overwrite=True)

    @classmethod
    def from_pretrained(cls, save_dir: Where, **kwargs: Any) -> "BaseQuantizeConfig":
        source = source_of(save_dir, kwargs)
        refuse_the_rest(kwargs, "BaseQuantizeConfig.from_pretrained")
        settings = _settings(source)
        if skipped := [key for key in settings if key not in cls.__annotations__]:
            warn([f"BaseQuantizeConfig has no place for these keys, and skips them: {', '.join(skipped)}."])
        return _config(settings)

    def _recipe(self) -> Recipe:
        self.__post_init__()  # its fields may have been set since
        ignore(self.to_dict(), {"model_file_base_name": None, "checkpoint_format": "gptq"})
        grouped = self.group_size != -1
        if scattered := grouped and self.desc_act and not self.static_groups:
            warn(["With desc_act, groups are always static here, so static_groups=False changes nothing."])
        return Recipe(
            method="gptq",
            bits=self.bits,
            group_size=self.group_size,
            symmetric=bool(self.sym),
            act_order=bool(self.desc_act),
            damping=self.damp_percent,
            static_groups=bool(self.static_groups or scattered) if grouped else None,
            propagate="all" if self.true_sequential else "between_blocks",
        )


class AutoGPTQForCausalLM(nn.Module):
    """Made by `from_pretrained` or `from_quantized`. Whatever it lacks is looked up on its `model`."""

    model: PreTrainedModel

    def __init__(self, held: Any = None, quantize_config: Any = None) -> None:
        if not isinstance(held, Study | Variant):
            raise SettingError("AutoGPTQForCausalLM is not called.", "Use its from_pretrained or from_quantized.")
        super().__init__()
        self._held = held
        self.model, self.quantize_config = held.model, quantize_config
        self.eval()

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: Where,
        quantize_config: BaseQuantizeConfig,
        max_memory: Any = None,
        trust_remote_code: bool = False,
        **kwargs: Any,
    ) -> "AutoGPTQForCausalLM":
        _check(quantize_config)
        kwargs |= {"max_memory": max_memory, "trust_remote_code": trust_remote_code}
        return cls(float_study(source_of(pretrained_model_name_or_path, kwargs), kwargs), quantize_config)

    @classmethod
    def from_quantized(
        cls,
        model_name_or_path: Where,
        device_map: Any = None,
        max_memory: Any = None,
        device: Any = None,
        **kwargs: Any,
    ) -> "AutoGPTQForCausalLM":
        kwargs |= {"device_map": device_map, "max_memory": max_memory, "device": device}
        refuse(kwargs, {"trainable": False}, "Packed layers are for inference. Leave it out.")
        ignore(kwargs, KERNELS)
        source, given = source_of(model_name_or_path, kwargs), kwargs.pop("quantize_config", None)
        settings = _settings(source, None if given is None else _check(given).to_dict())
        if basename := kwargs.pop("model_basename", None):
            settings["model_file_base_name"] = basename
        config = _config(settings)
        return cls(saved_variant(source, {**config.to_dict(), **settings}, kwargs), config)

    @property
    def quantized(self) -> bool:
        return isinstance(self._held, Variant)

    def quantize(self, examples: Any, batch_size: int = 1, **kwargs: Any) -> None:
        """examples: each has `input_ids`, and may have an `attention_mask`."""
        if isinstance(study := self._held, Variant):
            raise SettingError("This model is quantized already.", "Start again with from_pretrained.")
        kwargs["batch_size"] = batch_size
        ignore(kwargs, {**KERNELS, "batch_size": 1, "cache_examples_on_gpu": True})
        refuse_the_rest(kwargs, "quantize")
        if examples is None:
            raise SettingError("There are no examples.", "Give a list such as [tokenizer(text), ...].")
        recipe = fitted(study, self.quantize_config._recipe())
        study.calibrate(examples)
        study.plan(recipe, format=GPTQ.name).check()
        self._held = study.quantize(recipe)
        self.model = self._held.model
        if isinstance(recipe.group_size, int):
            self.quantize_config = replace(self.quantize_config, group_size=recipe.group_size)

    def save_quantized(self, save_dir: Where, use_safetensors: bool = True, safetensors_metadata: Any = None) -> None:
        if not isinstance(self._held, Variant):
            raise CheckpointError("This model is not quantized yet.", "Call quantize(examples) first.")
        given = {"use_safetensors": use_safetensors, "safetensors_metadata": safetensors_metadata}
        ignore(given, {"use_safetensors": True, "safetensors_metadata": None})
        save(self._held, save_dir, GPTQ.name)

    save_pretrained = save_quantized

    def push_to_hub(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise CheckpointError("Nothing is uploaded from here.", "Call save_quantized, and then run `hf upload`.")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    @torch.no_grad()
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        return self.model.generate(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "model" or name.startswith("__"):
                raise
            return getattr(self.model, name)


def _check(config: Any) -> BaseQuantizeConfig:
    if not isinstance(config, BaseQuantizeConfig):
        raise SettingError(f"quantize_config cannot be {config!r}.", "Give a BaseQuantizeConfig.")
    return config


def _settings(source: Source, given: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """A checkpoint's settings, from the first place that has them. It knows them better than its caller does."""
    if path := source.file(CONFIG_FILE) or source.file("quant_config.json"):
        settings = read_config(path, [*BaseQuantizeConfig.__annotations__, *SYNONYMS])
    else:
        settings = getattr(source.config, "quantization_config", None) or given
    if not isinstance(settings, Mapping) or not {"bits", "w_bit", "quant_method"} & {*settings}:
        raise CheckpointError(
            f"{source.name} does not say how it was quantized.",
            "For a float model, use from_pretrained. For a GPTQ one, pass quantize_config.",
        )
    settings = {SYNONYMS.get(key, key): value for key, value in settings.items() if value is not None}
    if settings.get("quant_method", "gptq") != "gptq" or "zero_point" in settings:
        raise CheckpointError(f"{source.name} is not a GPTQ checkpoint.", "Open it with qworkbench.load.")
    if given and (differing := [key for key in ("bits", "group_size") if settings.get(key, given[key]) != given[key]]):
        warn([f"{source.name} has its own {' and '.join(differing)}, and quantize_config does not change that."])
    if given and given["model_file_base_name"]:
        settings["model_file_base_name"] = given["model_file_base_name"]
    return {"checkpoint_format": settings.get("format", "gptq"), **settings}


def _config(settings: Mapping[str, Any]) -> BaseQuantizeConfig:
    return BaseQuantizeConfig(**{f.name: settings[f.name] for f in fields(BaseQuantizeConfig) if f.name in settings})
