"""Every family in the manual's table is quantized, measured, chats, is saved and loads; and its row is true."""

import re
from unittest import mock

import pytest
import torch

import qworkbench as qw
from qworkbench.formats.gguf.architectures import family_of
from qworkbench.kernels import dispatch
from qworkbench.layers.packed_linear import packed_layers
from tests.support.gguf_cases import study_for
from tests.support.helpers import ROOT, assert_same_weights, logits, random_ids
from tests.support.releases import LISTED

TABLE = re.findall(r"^\| `\w+` \|(?: (?:yes|no) \|){3} .*$", (ROOT / "docs/models.md").read_text("utf-8"), re.MULTILINE)


def test_the_table_has_one_row_for_each_family():
    assert [row.split("`")[1] for row in TABLE] == LISTED


@pytest.mark.parametrize("family", LISTED)
@mock.patch.dict(dispatch.BACKENDS, clear=True)  # kernels take long to compile, and do not depend on the family
def test_it_is_quantized_measured_chats_and_is_saved_and_loaded(family, tmp_path):
    study = study_for(family)
    study.calibrate(random_ids(8, 64, seed=1))
    variant = study.quantize(qw.Recipe(bits=8, group_size=32))
    assert {*packed_layers(variant.model)} == {*study.structure.layers}
    assert 0 < study.perplexity(variant, text=random_ids())[variant.name].kl < 0.02

    reply = study.chat("Hello", variant, max_new_tokens=4, temperature=0)[variant.name]
    uncached = logits(variant.model, torch.tensor([reply.prompt_ids + reply.token_ids]))
    assert uncached[0, len(reply.prompt_ids) - 1 : -1].argmax(-1).tolist() == [*reply.token_ids]

    runs_in = set()
    for own, format in ((variant, None), (study.quantize(qw.Recipe(method="rtn", grid="q5_0")), "gguf")):
        with mock.patch("qworkbench.formats.gguf.Gguf.runtimes", ("llama.cpp",)):  # a second trial in transformers
            saved = own.save(tmp_path / str(format), format=format)
        reloaded = qw.load(saved.path, device="cpu")
        assert_same_weights(reloaded, own)
        torch.testing.assert_close(logits(reloaded.model), logits(own.model), rtol=0, atol=1e-3)
        runs_in |= {*saved.runs_in}
    answers = " | ".join("yes" if name in runs_in else "no" for name in ("transformers", "vllm", "llama.cpp"))
    row = f"| `{family}` | {answers} | `{family_of(study.model.config).architecture}` |"
    assert row in TABLE, f"docs/models.md should have: {row}"
