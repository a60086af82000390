"""Gemma's several residual streams, and the keys and values that its blocks share, travel as one stream."""

from unittest import mock

import pytest
import torch

import qworkbench as qw
from qworkbench.kernels import dispatch
from qworkbench.models.structure.catcher import BlockInputCatcher
from qworkbench.pipeline.block import BlockQuantizer
from tests.support.helpers import assert_same_weights, logits, random_ids
from tests.support.releases import SHARING_KEYS, release_model
from tests.support.tiny import tiny_tokenizer


@pytest.mark.parametrize("family", SHARING_KEYS)
@torch.no_grad()
def test_a_block_needs_nothing_of_earlier_ones_but_the_stream(family):
    catcher, ids = BlockInputCatcher(model := release_model(family)), random_ids()
    stream = catcher.enter(ids)[0]
    for index, block in enumerate(catcher.blocks):
        stream = catcher.enter(ids)[1][index](block, stream)  # a new call, which has seen no other block run
    torch.testing.assert_close(catcher.logits(stream), logits(model, ids))


@mock.patch.dict(dispatch.BACKENDS, clear=True)
def test_a_streamed_job_resumes_after_the_blocks_whose_keys_are_shared(tmp_path):
    release_model("gemma4_text").save_pretrained(tmp_path / "float")
    tiny_tokenizer().save_pretrained(tmp_path / "float")
    study, run, begun = qw.Study(tmp_path / "float", device="cpu", stream=True), BlockQuantizer.run, []
    study.calibrate(random_ids(8, 48))

    def failing_once(self):
        begun.append(self._index)
        if begun == [0, 1, 2]:
            raise KeyboardInterrupt
        run(self)

    with mock.patch.object(BlockQuantizer, "run", failing_once):
        with pytest.raises(KeyboardInterrupt):
            study.quantize(work_dir=tmp_path / "work")
        resumed = study.quantize(work_dir=tmp_path / "work")
    assert begun == [0, 1, 2, 2, 3]
    assert_same_weights(resumed, study.quantize(work_dir=tmp_path / "afresh"))
