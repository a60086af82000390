"""ipex-llm's import paths. See docs/from-ipex-llm.md."""

from qworkbench.compat.ipex_llm.optimize import optimize_model

__all__ = ["optimize_model"]
