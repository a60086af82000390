"""The whole pipeline on one device, checked against the CPU. Run on real GPUs and on the simulated one."""

import sys
from pathlib import Path

import pytest
import torch

import qworkbench as qw
from qworkbench.results.report import TITLES
from tests.support import logits, random_ids, study_of, use_every_measure

STACKS = [
    {"method": "guided", "own_tokens": 8, "head_bits": 8},
    {"method": "quarot+awq+gptq+descent", "grid": "nvfp4", "online_rotations": True, "sweeps": 1, "kv_cache": "int8"},
    {"method": "smoothquant+hqq", "activations": "int8", "static_activations": True},
]


def whole_pipeline(device, family, folder):
    results = {}
    for where in ("cpu", device):
        study = study_of(family, device=where, attn_implementation="eager")
        for method in ("rtn", "gptq", "corrected"):
            variant = study.quantize(qw.Recipe(method=method, group_size=32, symmetric=method != "gptq"))
        results[where] = study.perplexity(windows=4), study.layer_errors(), study.activations(2)

    kind = torch.device(device).type
    assert {tensor.device.type for tensor in variant.model.state_dict().values()} == {kind}
    (cpu_scores, cpu_errors, cpu_sizes), (scores, errors, sizes) = results["cpu"], results[device]
    assert scores["original"].perplexity == pytest.approx(cpu_scores["original"].perplexity, rel=1e-3)
    for name in study.variants:
        assert scores[name].kl == pytest.approx(cpu_scores[name].kl, rel=0.3)
        assert errors[name].stream == pytest.approx(cpu_errors[name].stream, rel=0.2)
    layer = next(iter(sizes.layers))
    assert sizes.layers[layer].rms == pytest.approx(cpu_sizes.layers[layer].rms, rel=1e-2)
    assert study.layer_detail(variant, layer).counts.sum() > 0

    replies = study.chat("Hello", max_new_tokens=7, temperature=0.8, top_p=0.9)
    assert all(reply.finish for reply in replies.values())
    # Pitfall L5: stop ids and a minimum length must not bring tensors from the host.
    ids = random_ids(1, 4).to(device)
    assert variant.model.generate(ids, min_new_tokens=3, max_new_tokens=3, eos_token_id=[1, 2]).shape == (1, 7)

    if family == "llama":
        use_every_measure(study, variant)
        again = qw.Study.open(study.save(Path(folder) / "study"), device=device)
        assert set(again._results()) == set(TITLES)
        torch.testing.assert_close(logits(again.variants[variant.name].model), logits(variant.model), rtol=0, atol=1e-3)

    for settings in STACKS:
        stacked = study.quantize(qw.Recipe(**settings))
        assert study.perplexity(stacked, windows=1)[stacked.name].kl < 0.1
        assert study.layer_errors(stacked)[stacked.name].stream[-1] < 0.6
        assert study.layer_detail(stacked, layer).weight_error < 0.3

    for format in (None, "dense"):
        saved = variant.save(Path(folder) / f"{family}-{format}", format=format)
        reloaded = qw.load(saved.path, device=device)
        assert reloaded.model.device.type == kind
        torch.testing.assert_close(logits(reloaded.model), logits(variant.model), rtol=1e-3, atol=1e-3)
    # A variant on the CPU can be measured against an original that is not.
    visitor = study.add(qw.load(saved.path, device="cpu"))
    assert study.perplexity(visitor, windows=4)[visitor.name].kl == pytest.approx(scores[variant.name].kl, rel=0.05)


if __name__ == "__main__":
    from tests.simulated_device import DEVICE

    there = torch.ones(2, device=DEVICE)
    with pytest.raises(RuntimeError, match="same device"):
        there + torch.ones(2)
    with pytest.raises(TypeError, match="numpy"):
        there.numpy()
    for name in sys.argv[2:]:
        whole_pipeline(str(DEVICE), name, sys.argv[1])
        print("passed", name)
