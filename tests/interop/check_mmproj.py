"""From our mmproj file, llama.cpp makes of an image what transformers does."""

import os
import re

import pytest
import torch

import qworkbench as qw
from tests.interop.tools import execute, found
from tests.support.vision import picture, tiny_processor, tiny_vision_model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["idefics3", "gemma3"])
def test_it_gives_the_embeddings_of_transformers(family, dtype, tmp_path):
    model = tiny_vision_model(family, processor := tiny_processor(family)).to(dtype)
    variant = qw.Study(model, tokenizer=processor).quantize(qw.Recipe(method="rtn", grid="q8_0"))
    out = variant.save(tmp_path / "out", format="gguf").path
    picture(0).save(image := tmp_path / "image.png")
    files = ("-m", out / "model.gguf", "--mmproj", out / "mmproj-model.gguf", "--image", image)
    settings = ("-p", "Hi", "-n", 1, "-t", 1, "--no-warmup", "--chat-template", "chatml", "--verbose")
    done = execute(
        found("LLAMA_CPP") / "llama-mtmd-cli", *files, *settings, env=os.environ | {"MTMD_DEBUG_EMBEDDINGS": "1"}
    )
    # It prints both ends of the first token, and figures of all of them.
    printed = (done.stdout + done.stderr).partition("first 16 values")[2].partition("=== END")[0]
    theirs = torch.tensor([float(number) for number in re.findall(r"(?<![\d.])-?\d+\.\d{6}(?![\d.])", printed)])

    def expected(image):
        pixels = processor.image_processor([image], return_tensors="pt")["pixel_values"]
        tokens = model.float().get_image_features(pixels, return_dict=True).pooler_output[0].detach()
        figures = [tokens.mean(), tokens.std(correction=0), tokens.min(), tokens.max()]
        return torch.cat([tokens[0, :16], tokens[0, -16:], torch.stack(figures)])

    assert (theirs[:36] - expected(picture(0))).norm() < 0.02 * theirs[:36].norm()
    assert (theirs[:36] - expected(picture(1))).norm() > 0.1 * theirs[:36].norm()
