"""One backward pass through the original, to learn how an error at each layer's output would reach the logits.

The gradient of KL from the original is 0 at the original, so the cost of a small error lies in the second
derivative. At the logits that is diag(p) − p pᵀ, for the predicted probabilities p. So we send back a random
vector that has just that covariance. Its gradient D at a layer's output then has the second derivative there
as its own covariance. No labels are needed, and the noise is far less than a sampled label's would be.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

LOGIT_ROWS = 128


@torch.enable_grad()
def trace_back(model: PreTrainedModel, window: Tensor, generator: torch.Generator) -> None:
    """Run a window forward and the random vector back. To get a layer's D, put a hook on its output."""

    def start(module: torch.nn.Module, args: Any, output: Tensor) -> Tensor:
        leaf = output if output.requires_grad else output.detach().requires_grad_()
        return leaf.clone()  # some families go on to change it in place

    ids = window[None]
    with model.get_input_embeddings().register_forward_hook(start):
        logits = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits[0]
    logits.backward(torch.cat([_probe(some, generator) for some in logits.detach().split(LOGIT_ROWS)]))


def _probe(logits: Tensor, generator: torch.Generator) -> Tensor:
    p = logits.float().softmax(-1)
    signs = torch.randint(2, p.shape, generator=generator, dtype=torch.int8).to(p.device) * 2 - 1
    probe = p.sqrt() * signs
    return (probe - p * probe.sum(-1, keepdim=True)).to(logits.dtype)
