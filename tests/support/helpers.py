"""Small helpers that many tests share."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import qworkbench as qw
from qworkbench.kernels import dispatch
from qworkbench.layers.packed_linear import packed_layers
from tests.support.tiny import VOCABULARY, tiny_model, tiny_tokenizer

ROOT = Path(__file__).resolve().parents[2]
# Read now, because tests are run without this variable unless they ask for the data.
WIKITEXT = os.environ.get("QWORKBENCH_WIKITEXT2")


def unavailable(reason):
    """Skip on a user's machine. In CI, everything but a GPU has to be there."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def real_study(name):
    try:
        return qw.Study(name)
    except qw.QWorkbenchError as error:
        if "hub did not supply" not in str(error):
            raise
        return unavailable(str(error))


def random_ids(rows=2, length=24, seed=0):
    return torch.randint(2, VOCABULARY - 1, (rows, length), generator=torch.Generator().manual_seed(seed))


def study_of(model="llama", *, device="cpu", dtype=None, **config):
    """A calibrated study of a tiny model, given as a family's name or an object."""
    model = tiny_model(model, **config) if isinstance(model, str) else model
    tokenizer = tiny_tokenizer(chat=model.config.model_type != "gpt2")
    study = qw.Study(model, tokenizer=tokenizer, device=device, dtype=dtype)
    study.calibrate("builtin", samples=16, seq_len=64)
    return study


@torch.no_grad()
def logits(model, ids=None):
    ids = random_ids() if ids is None else ids
    return model(input_ids=ids.to(model.device)).logits.cpu().float()


def plain_logits(model):
    """With every packed layer expanded, which is exact. The kernels round their inputs to 16 bits."""
    with mock.patch.dict(dispatch.BACKENDS, clear=True):
        return logits(model)


def weights(variant):
    """The quantized weights, by layer name."""
    return {name: layer.quantized_weight().dequantize().cpu() for name, layer in packed_layers(variant.model).items()}


def assert_same_weights(one, other):
    torch.testing.assert_close(weights(one), weights(other), rtol=0, atol=0)


def python(*args, cwd=ROOT, env=None, check=True, **options):
    """Run this interpreter in a new process."""
    command = [sys.executable, *map(str, args)]
    done = subprocess.run(command, cwd=cwd, env=os.environ | (env or {}), capture_output=True, text=True, **options)
    assert not check or done.returncode == 0, done.stderr[-4000:]
    return done


def decoded_logits(decoder, ids, prompt_length):
    """A fast decoder's logits after the prompt, and after each later token of `ids`, fed through its cache."""
    ids, slot = ids[0].tolist(), decoder.open()
    feeds = [ids[:prompt_length], *([token] for token in ids[prompt_length:])]
    found = [decoder.forward([(slot, tokens)])[0].clone() for tokens in feeds]
    decoder.close(slot)
    return torch.cat(found).float().cpu()


def use_every_measure(study, variant, part="0.mlp"):
    """Leave a result of each kind in the study, and a vote. Tasks need lm-eval, which a bare host lacks."""
    study.scorecard(variant, windows=1)
    study.activations(1)
    study.layer_errors(variant)
    study.layer_detail(variant, study.selection.layer)
    study.perplexity(variant, seq_len=16, windows=2)
    study.chat("Hello", variant, max_new_tokens=4)
    study.speed(variant, pairs="4-2", warm_up=0, trials=1)
    study.partings(variant, prompts=["Hello"], max_new_tokens=4)
    study.playground()
    study.microscope(methods=["rtn", "gptq"])
    study.gptq_step(columns=3)
    study.calibration_curve()
    study.allocate(qw.Recipe(method="rtn", target_bits=4))
    study.sensitivity(variant, measure=part, windows=1)
    study.tokens("A <b>class</b> is =1+1", variant)
    study.blame()
    study.repair(1)
    study.arena.ask("Hello", "original", variant, max_new_tokens=4)
    study.arena.vote("b")
