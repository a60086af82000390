"""Other tools' words, translated into ours. The docs/from-*.md pages say what is public here."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from qworkbench.compat.auto_gptq import AutoGPTQForCausalLM, BaseQuantizeConfig
    from qworkbench.compat.ipex_llm.optimize import load_low_bit, optimize_model
    from qworkbench.compat.ipex_llm.transformers import AutoModelForCausalLM

__all__ = ["AutoGPTQForCausalLM", "AutoModelForCausalLM", "BaseQuantizeConfig", "load_low_bit", "optimize_model"]

# Imported on first use, since torch takes seconds.
_LAZY = {
    **dict.fromkeys(["AutoGPTQForCausalLM", "BaseQuantizeConfig"], "auto_gptq"),
    **dict.fromkeys(["load_low_bit", "optimize_model"], "ipex_llm.optimize"),
    "AutoModelForCausalLM": "ipex_llm.transformers",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
