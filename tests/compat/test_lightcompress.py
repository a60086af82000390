import json
import re
from pathlib import Path

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM

import qworkbench as qw
from qworkbench.compat.lightcompress.config import Flags, read_config
from qworkbench.compat.lightcompress.samples import Samples, calibrate
from qworkbench.data.builtin import read_builtin
from qworkbench.methods.common.awq_files import read_finding
from tests.support.helpers import (
    ROOT,
    WIKITEXT,
    assert_same_weights,
    logits,
    random_ids,
    study_of,
    unavailable,
    weights,
)
from tests.support.tiny import save_tiny

SHIPPED = (Path(WIKITEXT).parent if WIKITEXT else ROOT.parent / "shared" / "data") / "configs" / "lightcompress"
W4 = {"bit": 4, "symmetric": False, "granularity": "per_group", "group_size": 32}
W8 = {"bit": 8, "symmetric": True, "granularity": "per_channel"}
A8 = {"bit": 8, "symmetric": True, "granularity": "per_token"}
TEXTS = ["--calibration", "ids.json", "--text", "held.json"]


@pytest.fixture
def write(tmp_path):
    (tmp_path / "ids.json").write_text(json.dumps(random_ids(4, 48).tolist()))
    (tmp_path / "held.json").write_text(json.dumps(random_ids(2, 32, seed=1).tolist()))

    def write(method="RTN", weight=W4, sections=None, **quant):
        content = {"quant": {"method": method, "weight": weight, **quant}, **(sections or {})}
        (tmp_path / "c.yml").write_text(yaml.safe_dump(content))
        return tmp_path / "c.yml"

    return write


@pytest.fixture
def go(run, tiny_folder):
    return lambda *args, model=tiny_folder: json.loads(run("run", *args, "--model", model, *TEXTS, "--json").out)


@pytest.fixture(scope="module")
def structure():
    return study_of().structure


def at(report):
    return {row["position"]: row for row in report["evaluations"]}


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("*.yml")) or [None], ids=lambda path: path and path.stem)
def test_every_shipped_file_runs(path, write, go, tmp_path):
    if path is None:
        unavailable(f"there are no configs in {SHIPPED}")
    report, asked = go(path, "--out", "out"), yaml.safe_load(path.read_text())
    scores = at(report)
    assert list(scores) == asked["eval"]["eval_pos"] and 0 < scores["fake_quant"]["kl"] < 1
    if "transformed" in scores and not asked["quant"].get("special", {}).get("weight_clip"):
        assert scores["transformed"]["kl"] < 1e-5
    assert len(report["saved"]) == sum(value is True for value in asked["save"].values())
    assert all(bool(weights(qw.load(saved["path"]))) == (saved["kind"] == "packed") for saved in report["saved"])
    assert not [notice for notice in report["notices"] if "means nothing" in notice]


@pytest.mark.parametrize(
    ("quant", "settings"),
    [
        ({"weight": W8 | {"granularity": "per_tensor"}}, {"grid_options": "rows=all", "group_size": "channel"}),
        (
            {"weight": W8 | {"granularity": "per_block", "block_size": 32}},
            {"grid_options": "rows=32", "group_size": 32},
        ),
        ({"weight": W8 | {"granularity": "per_head", "head_num": 4}}, {"grid_options": "heads=4"}),
        ({"weight": W4 | {"round_zp": False, "calib_algo": "mse"}}, {"grid_options": "float_zeros+fit=mse"}),
        ({"weight": W8 | {"bit": "e5m2", "quant_type": "float-quant"}}, {"grid": "fp8_e5m2"}),
        (
            {"weight": {"bit": 48, "bit8": {"granularity": "per_channel", "int_range": [-120, 120]}, "bit4": W4}},
            {"bits": 4, "grid_options": "via=120"},
        ),
        ({"weight": W4 | {"bit": "e2m1"}}, {"grid": "fp4", "symmetric": True}),
        ({"method": "GPTQ", "special": {"online_rotate": True}}, {"method": "quarot+gptq", "online_rotations": True}),
        ({"act": A8 | {"bit": 16, "symmetric": False}}, {"activations": "int16+asymmetric"}),
        (
            {"act": A8 | {"granularity": "per_tensor", "static": True, "calib_algo": "static_moving_minmax"}},
            {"activations": "int8", "static_activations": True, "static_range": "moving", "propagate": "none"},
        ),
        ({"kvcache": A8 | {"method": "Kivi", "bit": 4}}, {"kv_cache": "int4+clip=1.0+recent=128"}),
        (
            {"method": "GPTQ", "quant_out": True, "special": {"true_sequential": True, "percdamp": 0.1}},
            {"propagate": None, "static_groups": False, "damping": 0.1},
        ),
        (
            {
                "method": "awq",
                "quant_out": True,
                "special": {"trans_version": "v1", "weight_clip": True, "clip_sym": True},
            },
            {"propagate": "between_blocks", "awq_scales": "both", "mirrored_clip": True, "scale_shared_values": False},
        ),
        ({"method": "HQQ", "special": {"axis": 1, "iters": 5}}, {"grid_options": "hqq_growth=1.01+hqq_rounds=5"}),
        (
            {
                "method": "OmniQuant",
                "act": A8,
                "special": {"let": True, "use_shift": True, "epochs": 2, "let_lr": 0.001},
            },
            {"method": "smoothquant+omniquant", "activations": "int8+centred", "steps": 6, "scale_rate": 0.1},
        ),
    ],
)
def test_keys_become_settings(quant, settings, write, structure):
    recipe = read_config(write(**quant), Flags(), structure, batches=3).recipe
    assert {name: getattr(recipe, name) for name in settings} == settings


def test_mixed_and_ignored_layers_get_what_they_are_given(write, study):
    mix = {
        "setting_0": {"layer_name": ["down_proj#1-7"], "weight": W8},
        "setting_1": {"layer_name": ["o_proj"], "do_quant": False},
    }
    ignored = {"block_ids": ["0-0"], "layer_names": ["mlp.up_proj"], "speical_names": ["model.layers.1.mlp.gate_proj"]}
    config = read_config(write(act=A8, mix_bits=mix, sections={"ignored_layers": ignored}), Flags(), study.structure)
    variant, plan = study.quantize(config.recipe), study.plan(config.recipe)
    assert [name.removeprefix("model.layers.") for name in plan.skipped] == [
        *("0.self_attn.o_proj", "0.mlp.up_proj", "1.self_attn.o_proj", "1.mlp.gate_proj")
    ]
    first, second = (block.mlp.down_proj for block in variant.model.model.layers)
    assert (first.scheme.bits, second.scheme.bits, second.scheme.group_size) == (4, 8, None)
    assert first.preparation.rounding.kind == "int8" and not hasattr(second, "preparation")
    assert any("numbered 7" in notice for notice in config.notices)


def test_whatever_is_ignored_is_named(write):
    path = write(weight=W8 | {"group_size": 128, "ste": True}, quant_ot=True, sections={"eval": {"eval_pos": ["last"]}})
    config = read_config(path, Flags())
    words = " ".join(config.notices)
    assert config.recipe.group_size == "channel" and "contradicts granularity: per_channel" in words
    assert "quant.quant_ot means nothing here, so it is ignored. Did you mean 'quant_out'?" in words
    assert "ignored: quant.weight.ste" in words and "'last'" in words


@pytest.mark.parametrize(
    ("quant", "message"),
    [
        ({"method": "SpQR"}, "quant.method cannot be 'SpQR'"),
        ({"weight": None}, "no quant.weight"),
        ({"weight": 4}, "quant.weight cannot be '4'"),
        ({"weight": W4 | {"bit": 16}}, "quant.weight.bit cannot be 16"),
        ({"weight": W4 | {"quant_type": "float-quant"}}, "contradicts bit: 4"),
        ({"weight": W4 | {"symmetric": "False"}}, "without quotes"),
        ({"weight": W4 | {"group_size": 48}}, "Groups of 48 do not divide"),
        ({"weight": W8 | {"int_range": [-200, 200]}}, "do not fit 8 bits"),
        ({"act": A8 | {"static": True}}, "give per_tensor"),
        ({"method": "HQQ", "weight": W8}, "symmetric: False"),
        ({"method": "GPTQ", "special": {"owq": True, "n_outs": [1]}}, "Give 7 counts"),
        ({"method": "GPTQ", "sections": {"save": {"save_vllm": True}}}, "save_vllm: .*static_groups: True"),
        ({"weight": W4 | {"round_zp": False}, "sections": {"save": {"save_sgl": True}}}, "save_sgl: .*fractional"),
        ({"act": A8 | {"bit": 6}, "sections": {"save": {"save_vllm": True}}}, "save_vllm: .*cannot hold activations"),
        ({"weight": W8, "sections": {"save": {"save_autoawq": True}}}, "save_autoawq: awq holds only 4 bits"),
        ({"method": "OmniQuant", "special": {"search_clip_init": True, "load_clip": True, "clip_path": "."}}, "pickle"),
        ({"mix_bits": {"a": {"layer_name": ["dwn_proj"], "weight": W8}}}, "Did you mean 'down_proj'"),
        ({"sections": {"save": {"save_trtllm": True}}}, "save_trtllm cannot be honoured"),
        ({"sections": {"model": {"torch_dtype": "print(1)"}}}, "model.torch_dtype cannot be"),
    ],
)
def test_what_cannot_be_honoured_stops_the_run_before_any_work(quant, message, write, run, tiny_folder, tmp_path):
    output = run("run", write(**quant), "--model", tiny_folder, "--out", "out", status=2)
    assert re.search(message, output.err) and "Quantizing" not in output.err
    assert not (tmp_path / "out").exists()


def test_placeholders_are_asked_for_and_a_dry_run_writes_nothing(write, run, tiny_folder, tmp_path):
    sections = {"model": {"path": "model path"}, "save": {"save_vllm": True, "save_path": "/path/to/save/"}}
    path = write(sections=sections)
    error = run("run", path, status=2).err
    assert "Give --model" in error and "Give --out" in error
    assert "Recipe(method='rtn'" in run("run", path, "--dry-run").out
    plan = run("run", path, "--model", tiny_folder, "--out", "out", "--dry-run").out
    assert "14 quantized" in plan and "out/vllm_quant_model" in plan and not (tmp_path / "out").exists()


def test_each_switch_saves_the_same_weights_and_replaces_nothing_unasked(write, go, run, tiny_folder):
    switches = ["save_fake", "save_vllm", "save_sgl", "save_lightllm", "save_autoawq", "save_mlcllm", "save_autogptq"]
    path = write(sections={"save": dict.fromkeys(switches, True)})
    fake, *packed = (qw.load(saved["path"]) for saved in go(path, "--out", "out")["saved"])
    expected = qw.Study(tiny_folder).quantize(qw.Recipe(method="rtn", group_size=32, symmetric=False))
    for variant in packed:
        assert_same_weights(variant, expected)
    assert all(torch.equal(fake.model.get_submodule(name).weight, W) for name, W in weights(expected).items())
    assert "exists" in run("run", path, "--model", tiny_folder, "--out", "out", status=2).err


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_float_checkpoints_do_without_online_rotations(family, write, go, tmp_path):
    model = save_tiny(tmp_path / "model", family)
    positions = ["transformed", "fake_quant", "fake_quant_wo_kv"]
    sections = {"save": {"save_trans": True, "save_fake": True}, "eval": {"eval_pos": positions}}
    special = {"rotate_mode": "random", "online_rotate": True}
    path = write("Quarot", W8, sections, special=special, kvcache=A8 | {"bit": 3})
    report = go(path, "--out", "out", model=model)
    scores = at(report)
    assert scores["transformed"]["kl"] < 1e-6 < scores["fake_quant_wo_kv"]["kl"] < scores["fake_quant"]["kl"] / 10
    assert any("leaves out the online rotations" in notice for notice in report["notices"])
    folders = model, "out/transformed_model", "out/fake_quant_model"
    original, rotated, rounded = (logits(AutoModelForCausalLM.from_pretrained(folder)) for folder in folders)
    assert (rotated - original).norm() < 1e-4 * original.norm() < (rounded - original).norm() < 0.05 * original.norm()


@pytest.mark.parametrize("weight", [W4 | {"bit": 3}, W4 | {"bit": 3, "symmetric": True}])
def test_a_second_step_goes_on_from_what_the_first_saved(weight, write, go):
    def made(method, special, out, switches=(), **model):
        path = write(method, weight, {"save": dict.fromkeys(["save_quant", *switches], True)}, special=special)
        go(path, "--out", out, **model)
        return torch.cat([W.flatten() for W in weights(qw.load(f"{out}/real_quant_model")).values()])

    def alike(one, other):
        return torch.isclose(one, other, rtol=0.01).float().mean()

    special = {"weight_clip": True, "do_gqa_trans": True, "clip_sym": True}
    clamped = made("Awq", special, "v1", ["save_trans"])
    assert alike(made("RTN", {}, "after-v1", model="v1/transformed_model"), clamped) > 0.95  # clamped weights tie
    assert alike(made("RTN", {}, "plain"), clamped) < 0.5

    narrowed = made("Awq", special | {"clip_version": "v2", "save_scale": True, "save_clip": True}, "v2")
    start = {"let": True, "search_scale_init": True, "scale_path": "v2", "epochs": 0}
    start |= {"search_clip_init": True, "load_clip": True, "clip_path": "v2"}
    assert alike(made("OmniQuant", start, "after-v2"), narrowed) > 0.98
    assert alike(made("OmniQuant", start | {"epochs": 30, "let_lr": 0.0005}, "tuned"), narrowed) < 0.98


def test_the_caches_scales_are_those_of_its_keys_and_values(write, go, tiny_folder, tmp_path):
    path = write(
        weight=W8, kvcache=A8 | {"granularity": "per_head"}, sections={"save": {"save_lightllm_kv_calib": True}}
    )
    go(path, "--out", "out")
    record, model = json.loads((tmp_path / "out" / "kv_cache_calib.json").read_text()), qw.Study(tiny_folder).model
    first = model.model.layers[0]
    values = first.self_attn.v_proj(first.input_layernorm(model.model.embed_tokens(random_ids(4, 48))))
    expected = values.view(4, 48, 2, 16).abs().amax((1, 3)).mean(0) / 448
    assert record["scales_shape"] == [2, 4] and record["scales"][0][2:] == pytest.approx(expected.tolist(), rel=0.02)


def test_saved_scales_of_version_1_are_read_and_checked():
    path = ROOT / "tests" / "fixtures" / "v1-scales.safetensors"
    assert (
        read_finding(path, "scales", "up", [3]).tolist() == [0.5, 1, 2]
        and read_finding(path, "scales", "o", [3]) is None
    )
    for kind, shape, message in [("scales", [4], "are not"), ("clips", [3], "does not hold")]:
        with pytest.raises(qw.QWorkbenchError, match=message):
            read_finding(path, kind, "up", shape)


def test_saved_clips_of_version_1_are_read():
    path = ROOT / "tests" / "fixtures" / "v1-clips.safetensors"
    assert read_finding(path, "clips", "up", [2, 1, 2]).tolist() == [[[1, 0.75]], [[0.5, 1]]]


def test_settings_by_block_reach_the_experts(write):
    experts, flags = study_of("mixtral", num_local_experts=2).structure, Flags(None, None, None, None)
    path = write(sections={"ignored_layers": {"block_ids": [0], "layer_names": ["down_proj"]}})
    skipped = read_config(path, flags, experts, 1).recipe.skip
    assert skipped == tuple(f"model.layers.0.mlp.experts.{expert}.down_proj" for expert in range(2))
    with pytest.raises(qw.QWorkbenchError, match="no counts for experts"):
        read_config(write("GPTQ", special={"owq": True, "n_outs": [2] * 4}), flags, experts, 1)


def test_a_path_that_is_spelt_like_a_corpus_stays_a_path(write, structure, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = write("GPTQ", sections={"calib": {"name": "c4", "download": False, "path": "./c4", "n_samples": 2}})
    assert read_config(path, Flags(None, None, None, None), structure, 1).samples.source == str(tmp_path / "c4")


def test_chats_that_a_base_model_cannot_be_scored_on_stop_the_run_before_its_work(write, run, tmp_path):
    (tmp_path / "chats.json").write_text(json.dumps([[{"role": "user", "content": "Hello"}]]))
    path = write(sections={"eval": {"eval_pos": ["fake_quant"], "name": "wikitext2"}})
    errors = run("run", path, "--model", save_tiny(tmp_path / "base", "gpt2"), "--text", "chats.json", status=2).err
    assert "no chat template" in errors and "Quantizing" not in errors


def test_a_saved_data_set_is_read_from_its_path(write, run, tiny_folder, tmp_path):
    from datasets import Dataset

    text = read_builtin(True)
    Dataset.from_dict({"sentence": [text[n * 300 : (n + 1) * 300] for n in range(9)]}).save_to_disk(
        tmp_path / "data" / "ptb"
    )
    calib = {"name": "ptb", "download": False, "path": "data/ptb", "n_samples": 3, "seq_len": 64, "preproc": "ptb_gptq"}
    scored = {"eval_pos": ["fake_quant"], "name": ["ptb"], "path": "data", "seq_len": 64}
    path = write("SmoothQuant", W8, {"calib": calib, "eval": scored})
    report = json.loads(run("run", path, "--model", tiny_folder, "--json").out)
    assert report["calibration_tokens"] == 192 and report["evaluations"][0]["protocol"].startswith("ptb")


def test_a_list_of_evaluations_decodes_and_generates(write, run, tiny_folder, tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own" / "samples.json").write_text(json.dumps([{"question": "What is a class?", "answer": " A type."}]))
    common = {"eval_pos": ["pretrain", "fake_quant"], "name": "custom_ppl", "path": "own", "download": False}
    entries = [common, common | {"type": "decode_ppl"}, common | {"type": "generate_only", "max_new_tokens": 3}]
    path = write(kvcache=A8 | {"bit": 4}, sections={"eval": entries, "model": {"path": str(tiny_folder)}})
    rows = json.loads(run("run", path, "--json").out)["evaluations"]
    whole, decoded = ([row["perplexity"] for row in rows[start : start + 2]] for start in (0, 2))
    assert decoded == pytest.approx(whole, rel=0.02) and whole[0] != whole[1]
    assert rows[4]["replies"][0]["prompt"].startswith("What is a class?") and rows[4]["replies"][0]["text"]
    assert "top-1 agreement" in run("run", path).out


def test_each_preproc_draws_samples_in_its_own_way(study):
    text = read_builtin(True)
    long, short = [text[n * 900 : (n + 1) * 900] for n in range(6)], [f"Line {n} of a few." for n in range(30)]
    starts = [tuple(study.tokenizer(each).input_ids[:32]) for each in long]

    def drawn(preproc, source=(*long, *short), seed=0, count=5):
        return calibrate(study, Samples(list(source), None, count, 32, preproc, seed, False)).windows

    assert len({*drawn("general")} & {*starts}) == 5 and drawn("general") != drawn("general", seed=1)
    assert all(len(w) == 32 and w not in starts for w in drawn("c4_gptq") + drawn("wikitext2_gptq"))
    assert min(map(len, drawn("pileval_smooth"))) < 32
    joined = drawn("pileval_awq", count=12)
    assert 1 < len(joined) < 12 and all("of a few" in study.tokenizer.decode(window) for window in joined)
    with pytest.warns(qw.QWorkbenchWarning, match="give 0 of 5 samples"):
        assert [len(window) for window in drawn("general", short)] == [32] * 5


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_a_model_that_is_streamed_scores_the_same(family, write, go, tmp_path):
    def scores(stream):
        sections = {"eval": {"eval_pos": ["transformed", "fake_quant"], "inference_per_block": stream}}
        path = write(
            "Awq", sections=sections | {"save": {"save_trans": True, "save_fake": True}}, special={"weight_clip": True}
        )
        return [row["kl"] for row in go(path, "--out", f"out-{stream}", model=model)["evaluations"]]

    model = save_tiny(tmp_path / "model", family)
    assert scores(True) == pytest.approx(scores(False), rel=0.02)
