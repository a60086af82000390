"""The whole pipeline on one device, checked against the CPU. Run on real GPUs and on the simulated one."""

import json
import sys
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import qworkbench as qw
from qworkbench.cli import main
from qworkbench.grids import Scheme
from qworkbench.kernels import dispatch
from qworkbench.kernels.tiles import Tiles
from qworkbench.measures.common.measure import MEASURES
from qworkbench.methods.clip import search_qparams
from qworkbench.methods.common.hessian import factor
from qworkbench.methods.corrected import solve_rows
from qworkbench.methods.descent import descend
from qworkbench.models.loading import placement
from qworkbench.models.offload import is_streamed
from qworkbench.planning import memory
from tests.methods.test_solvers import loss, problem
from tests.support.helpers import assert_same_weights, logits, random_ids, study_of, use_every_measure
from tests.support.tiny import save_tiny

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
    # Stop ids and a minimum length must not bring tensors from the host.
    ids = random_ids(1, 4).to(device)
    assert variant.model.generate(ids, min_new_tokens=3, max_new_tokens=3, eos_token_id=[1, 2]).shape == (1, 7)

    if family == "llama":
        use_every_measure(study, variant)
        again = qw.Study.open(study.save(Path(folder) / "study"), device=device)
        assert set(again.results.overview()) == set(MEASURES) - {"tasks"}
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


def gguf_grids(device):
    """Off the CPU, they are solved by the kernels' references."""
    W, _, H = problem(8, 256)
    for scheme in map(Scheme.of_grid, ("q2_k", "iq4_xs", "iq3_xxs")):
        losses = []
        for w, h in ((W, H), (W.to(device), H.to(device))):
            factored = factor(h, 0.01, dim=scheme.kind.dim, group=scheme.group_size)
            solved = descend(w, h, solve_rows(w, h, factored, scheme, W.dtype), 1)
            searched = search_qparams(w, h.diagonal(), scheme, W.dtype).round(w)
            losses.append([float(loss(w, h, Tiles.of(weight).weight()).sum()) for weight in (solved, searched)])
        assert losses[1] == pytest.approx(losses[0], rel=0.1)


def beyond_one_device(device, folder):
    """Streamed to the device from files; and with one block there, and the rest of the model on the CPU."""
    model = save_tiny(Path(folder) / "model", num_hidden_layers=3)
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"attn_implementation": "eager"}))
    spread = {"": "cpu", "model.layers.1": device, "model.layers.2": "disk"}
    kls = []
    for index, options in enumerate([{"device": "cpu"}, {"device": device, "stream": True}, {"device_map": spread}]):
        study = qw.Study(model, **options)
        study.calibrate("builtin", samples=8, seq_len=64)
        variant = study.quantize(qw.Recipe(method="awq+gptq", bits=8, skip="o_proj"))
        homes = [{t.device.type for t in block.state_dict().values()} for block in variant.model.model.layers]
        assert homes == [{"cpu"}, {torch.device(device).type if "device_map" in options else "cpu"}, {"cpu"}]
        kls.append(study.perplexity(windows=2)[variant.name].kl)
        assert study.layer_errors()[variant.name].stream[-1] < 0.05 and study.chat("Hello", max_new_tokens=2)
        assert study.microscope(layer="layers.1.mlp.up_proj", methods=["rtn"])
        reloaded = qw.load(variant.save(Path(folder) / f"spread-{index}").path, device="cpu")
        torch.testing.assert_close(logits(reloaded.model), logits(variant.model), rtol=0, atol=0.01)
    assert kls == pytest.approx([kls[0]] * 3, rel=0.3)

    # A model that its owner has spread stays so. Its errors can be traced, and its activations can wait on the host.
    study = qw.Study(model, device_map={"": "cpu", "model.layers.1": device})
    assert study.summary.other_devices == (str(torch.zeros(1, device=device).device),)
    assert study.sensitivity(study.quantize(qw.Recipe(method="guided", max_tokens=256))).estimate
    study = study_of(device=device, attn_implementation="eager")
    expected = study.quantize()
    with mock.patch.object(memory, "room", return_value=study.plan().memory - 1):
        assert study.plan().activations == "host"
        assert_same_weights(study.quantize(), expected)


def short_of_room(device, folder):
    """An original that is streamed only for lack of room has variants that are not, also when they are opened again."""
    model = save_tiny(Path(folder) / "crowded")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"attn_implementation": "eager"}))
    with mock.patch.object(placement, "ONLY_SHARE", 0):
        study = qw.Study(model, device=device)
        variant = study.quantize(qw.Recipe(method="rtn"))
        again = qw.Study.open(study.save(Path(folder) / "crowded-study"), device=device)
    assert study.summary.streamed and again.summary.streamed
    for each in (variant, again.variants[variant.name]):
        assert {tensor.device.type for tensor in each.model.state_dict().values()} == {torch.device(device).type}
        assert not is_streamed(each.model) and torch.equal(logits(each.model), logits(variant.model))
    assert 0 < again.perplexity(windows=1)[variant.name].kl < 0.1


def doctor(device):
    """`doctor --gpu` passes, and fails once a kernel is wrong."""

    def report():
        with mock.patch.object(sys, "argv", ["qworkbench", "doctor", "--gpu", "--device", device]):
            with redirect_stdout(StringIO()) as out, pytest.raises(SystemExit) as ended:
                main()
            return ended.value.code, " ".join(out.getvalue().split())

    status, words = report()
    assert status == 0 and "checks passed." in words and "FAILED" not in words and str(Path.home()) not in words, words

    def wrong_product(tiles, x, bias):
        return tiles.plain_product(x, bias) * (1.1 if tiles.layout.scheme.grid == "q6_k" and len(x) == 9 else 1)

    kernels = SimpleNamespace(ROW_COUNTS=(1,), candidates=lambda *_: [wrong_product])
    with (
        mock.patch.dict(sys.modules, wrong_kernels=kernels),
        mock.patch.dict(dispatch.BACKENDS, {torch.device(device).type: "wrong_kernels"}),
    ):
        status, words = report()
    assert status == 1 and "products, q6_k FAILED" in words and words.count("FAILED") == 1, words


if __name__ == "__main__":
    from tests.support.simulated_device import DEVICE

    there = torch.ones(2, device=DEVICE)
    with pytest.raises(RuntimeError, match="same device"):
        there + torch.ones(2)
    with pytest.raises(TypeError, match="numpy"):
        there.numpy()
    for name in sys.argv[2:]:
        whole_pipeline(str(DEVICE), name, sys.argv[1])
        print("passed", name)
    beyond_one_device(str(DEVICE), sys.argv[1])
    short_of_room(str(DEVICE), sys.argv[1])
    gguf_grids(str(DEVICE))
    doctor(str(DEVICE))
