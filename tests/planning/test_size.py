import json
import re
from collections import Counter
from unittest import mock

import pytest
import torch
from transformers import AutoConfig

import qworkbench as qw
from qworkbench.core.errors import SettingError, byte_count
from qworkbench.formats.common.format import FORMATS
from qworkbench.planning.ceiling import cache_bytes
from qworkbench.recipe.recipe import amended
from tests.formats.test_trial import gap_in_transformers
from tests.support.families import family_model
from tests.support.helpers import assert_same_weights, random_ids, study_of
from tests.support.tiny import tiny_model, tiny_tokenizer

TOUCHY = "model.layers.1.self_attn.o_proj"


def uneven(family="llama", **config):
    """One small layer's output is far larger than the others', and so is its error."""
    model = tiny_model(family, dtype=torch.bfloat16, **config)
    model.get_submodule(TOUCHY).weight.data *= 12
    return model


@pytest.fixture(scope="module")
def wide():
    """Its rows are whole blocks of 256, so every one of GGUF's grids is open to it."""
    return study_of(uneven(hidden_size=256, intermediate_size=256, initializer_range=0.05))


@pytest.fixture(scope="module")
def narrow():
    return study_of(uneven())


def on_disk(folder):
    return sum(path.stat().st_size for path in folder.iterdir() if path.suffix in (".gguf", ".safetensors"))


def smallest(study, **settings):
    [conflict] = study.plan(qw.Recipe(size="1kB", **settings)).conflicts
    return re.search(r"Give (\S+) or more", conflict)[1]


@pytest.mark.parametrize(
    ("typed", "kept", "count"),
    [
        ("90MB", "90MB", 90 * 10**6),
        (" 90 mb ", "90MB", 90 * 10**6),
        ("90\u00a0M", "90MB", 90 * 10**6),
        ("4.1gb", "4.1GB", 4_100_000_000),
        (".5 GiB", ".5GiB", 2**29),
        ("1000 bytes", 1000, 1000),
        ("123456", 123456, 123456),
        (9e7, 9 * 10**7, 9 * 10**7),
        ("q4_k_m", "Q4_K_M", None),
        ("Q5_K", "Q5_K_M", None),
    ],
)
def test_a_size_is_read_as_people_type_it(typed, kept, count, tmp_path):
    recipe = qw.Recipe(size=typed)
    assert recipe.size == kept and recipe.bits is None and recipe.calibrated
    assert count is None or byte_count("size", recipe.size) == count
    assert qw.Recipe.open(recipe.save(tmp_path / "recipe.json")) == recipe == eval(repr(recipe), {"Recipe": qw.Recipe})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *(
            ({"size": size}, "as in '8GB' or '90MB'")
            for size in ("1,5GB", 4.5, 0, "-3MB", True, "", "3 GBs", float("inf"))
        ),
        ({"size": "Q4_K_X"}, "Did you mean 'Q4_K_"),
        ({"size": "1GB", "bits": 4}, "bits cannot be set too"),
        ({"size": "1GB", "grid": "q4_k"}, "grid cannot be set too"),
        ({"size": "1GB", "memory": "2GB"}, "size and memory each say"),
        ({"size": "1GB", "context": 512}, "only towards memory"),
        ({"size": "1GB", "method": "hqq"}, "fits no size"),
        ({"runtime": "vllm"}, "and it has none"),
        ({"head_grid": "nf4"}, "a grid of GGUF's"),
        ({"head_grid": "q6_k", "head_bits": 4}, "has 6 bits, not 4"),
    ],
)
def test_what_cannot_be_meant_is_refused(settings, message):
    with pytest.raises(SettingError, match=message):
        qw.Recipe(**settings)


def test_a_size_and_a_width_each_take_the_others_place():
    assert amended({"bits": 3, "max_tokens": 64}, {"size": "1GB"}) == qw.Recipe(size="1GB", max_tokens=64)
    assert amended({"memory": "1GB", "context": 9, "runtime": "vllm"}, {"bits": 3}) == qw.Recipe(bits=3)
    assert amended({"memory": "1GB", "context": 9}, {"size": "2GB"}) == qw.Recipe(size="2GB")


def test_a_size_beats_the_grid_of_that_size_and_its_recipe_makes_it_again(wide, tmp_path):
    even = wide.quantize(qw.Recipe(grid="q4_k", head_grid="q4_k", embedding_grid="q4_k"))
    ceiling = even.save(tmp_path / "even").weight_bytes
    fitted = wide.quantize(qw.Recipe(size=ceiling))
    saved = fitted.save(tmp_path / "fitted")
    assert saved.format == "gguf" and 0.99 * ceiling <= on_disk(saved.path) == saved.weight_bytes <= ceiling
    scores, layers = wide.perplexity(even, fitted), wide.plan(fitted.recipe).layers
    assert scores[fitted.name].kl < 0.6 * scores[even.name].kl
    assert layers[TOUCHY].bits >= layers["model.layers.1.mlp.up_proj"].bits + 2  # whose output it drowns
    assert {"lm_head", "model.embed_tokens"} <= layers.keys()
    assert_same_weights(wide.quantize(qw.Recipe.open(saved.path / "recipe.json")), fitted)


@pytest.mark.parametrize("tied", [False, True])
def test_the_estimate_is_near_the_kl_that_the_embeddings_and_the_head_cause(tied):
    study = study_of(tie_word_embeddings=tied)
    wide_blocks = {"overrides": {"layers": {"grid": "q8_0"}}, "head_bits": 4, "embedding_bits": 4}
    allocation = study.allocate(qw.Recipe(size="1MB", method="gptq", **wide_blocks))
    variant = study.quantize(allocation.recipe)
    measured = study.perplexity(variant, windows=16)[variant.name].kl
    assert 0.6 < sum(allocation.harm.values()) / measured < 1.6


@pytest.mark.parametrize("runtime", ["llama.cpp", "transformers", "vllm"])
def test_too_small_a_size_is_refused_before_any_work_with_the_smallest_that_works(runtime, tmp_path):
    study = study_of(dtype="float32")
    least = smallest(study, runtime=runtime)
    with pytest.raises(SettingError, match="the smallest possible for"):
        study.quantize(qw.Recipe(size=int(0.98 * byte_count("size", least)), runtime=runtime))
    assert not study._budget_sensitivities
    saved = study.quantize(qw.Recipe(size=least, runtime=runtime, method="rtn")).save(tmp_path / "out")
    assert 0.97 < on_disk(saved.path) / byte_count("size", least) <= 1 and runtime in saved.runs_in


@pytest.mark.parametrize("runtime", ["transformers", "vllm"])
def test_a_size_for_integers_loads_and_beats_one_width(narrow, runtime, tmp_path):
    even = narrow.quantize(qw.Recipe(bits=4))
    ceiling = even.save(tmp_path / "even").weight_bytes
    fitted = narrow.quantize(qw.Recipe(size=ceiling, runtime=runtime))
    saved, scores = fitted.save(tmp_path / "out"), narrow.perplexity(even, fitted, windows=8)
    assert runtime in saved.runs_in and 0.99 * ceiling <= on_disk(saved.path) <= ceiling
    assert scores[fitted.name].kl < 0.7 * scores[even.name].kl
    # Only vLLM reads packed embeddings.
    tightest = narrow.plan(qw.Recipe(size=smallest(narrow, runtime=runtime), runtime=runtime)).layers
    assert "lm_head" in tightest and ("model.embed_tokens" in tightest) == (runtime == "vllm")
    assert runtime == "vllm" or gap_in_transformers(fitted, saved.path) < 0.05


@pytest.mark.parametrize(
    ("family", "settings", "format"),
    [
        ("gpt2", {}, "gguf"),
        ("llama3", {"skip": ["lm_head", "0.mlp"]}, "gguf"),
        ("qwen2", {"method": "quarot+gptq"}, "gguf"),
        ("gpt2", {"runtime": "vllm"}, "gptq"),
        ("llama", {"format": "gptq"}, "gptq"),
        ("llama", {"group_size": 32, "symmetric": False, "runtime": "transformers"}, "compressed-tensors"),
        ("gemma3_text", {"runtime": "transformers"}, "compressed-tensors"),
        ("mixtral", {"runtime": "transformers"}, "compressed-tensors"),
        ("qwen3_moe", {"runtime": "vllm"}, "compressed-tensors"),
    ],
)
def test_the_files_stay_under_the_ceiling_and_near_it(family, settings, format, tmp_path):
    study, settings = study_of(family_model(family)), {"method": "rtn", **settings}
    ceiling = int(1.06 * byte_count("size", smallest(study, **settings)))
    plan = study.plan(qw.Recipe(size=ceiling, **settings))
    saved = study.quantize(qw.Recipe(size=ceiling, **settings)).save(tmp_path / "out")
    assert saved.format == plan.format == format and 0.97 * ceiling <= on_disk(saved.path) <= ceiling
    assert plan.recipe.runtime is None or plan.recipe.runtime in saved.runs_in


@pytest.mark.parametrize("runtime", ["llama.cpp", "transformers"])
def test_a_head_that_rotation_unties_counts_even_if_it_is_skipped(runtime, tmp_path):
    study = study_of(tie_word_embeddings=True)
    settings = {"method": "quarot+rtn", "skip": "lm_head", "runtime": runtime}
    least = smallest(study, **settings)
    saved = study.quantize(qw.Recipe(size=least, **settings)).save(tmp_path / "out")
    assert 0.97 < on_disk(saved.path) / byte_count("size", least) <= 1


def test_a_group_size_need_not_fit_layers_that_have_their_own(narrow):
    own = {pattern: {"group_size": 32} for pattern in ("self_attn", "gate_proj", "up_proj")}
    found = narrow.allocate(qw.Recipe(size="1MB", method="rtn", runtime="transformers", group_size=128, overrides=own))
    layers = narrow.plan(found.recipe).layers
    assert (layers[TOUCHY].group_size, layers["model.layers.0.mlp.down_proj"].group_size) == (32, 128)


def test_another_format_than_it_was_fitted_for_says_if_it_is_over(narrow, tmp_path):
    variant = narrow.quantize(qw.Recipe(size="120kB", runtime="transformers", method="rtn", head_bits=4, widths=[2, 4]))
    assert "more than the size that they fit as" in variant.save(tmp_path / "out", format="dense").notices[-1]


def test_pins_hold_and_further_sizes_need_no_pass_of_their_own(wide):
    wide.allocate(qw.Recipe(size="Q4_K_M"))
    events, pins = [], {"0.self_attn.k_proj": {"bits": 8}, TOUCHY: {"grid": "q2_k"}}
    found = wide.allocate(qw.Recipe(size="Q3_K_L", overrides=pins, head_grid="q5_0"), progress=events.append)
    layers = wide.plan(found.recipe).layers
    assert not events and found.pinned == ("model.layers.0.self_attn.k_proj", TOUCHY)
    assert [layers[name].grid for name in (*found.pinned, "lm_head")] == ["q8_0", "q2_k", "q5_0"]
    assert "Q2_K" in repr(found) and found.records()[0][-1] == "grid" and found.plot().data


def test_slow_grids_are_used_only_as_far_as_the_presets_speed_allows(wide):
    def time(recipe):
        layers = wide.plan(wide.allocate(recipe).recipe).layers
        sizes = Counter({name: layer.size for name, layer in wide.structure.layers.items()}, lm_head=512 * 256)
        return sum(sizes[name] * FORMATS["gguf"].decoding_cost(scheme) for name, scheme in layers.items())

    free, usual, quick = (time(qw.Recipe(size="Q2_K", min_speed=speed)) for speed in (0, None, 1))
    assert free > 1.15 * usual and usual > quick


def test_a_size_that_is_more_than_enough_says_so(narrow):
    plan = narrow.plan(qw.Recipe(size="1GB"))
    assert "takes only" in plan.notices[0] and {scheme.grid for scheme in plan.layers.values()} == {"q8_0"}


def test_conflicts_name_their_cause(narrow):
    def conflict(study=narrow, **settings):
        return " ".join(study.plan(qw.Recipe(**settings)).conflicts)

    assert "no such grid" in conflict(size="1MB", runtime="llama.cpp", group_size=64)
    assert "does not pack" in conflict(size="1MB", format="dense")
    assert "save no memory there" in conflict(memory="9MB", runtime="transformers")
    assert "reads at most 128" in conflict(memory="9MB", context=129)
    assert "multiples of 256" in conflict(head_grid="q6_k")
    opt = study_of(family_model("opt"))
    assert "not known for this model" in conflict(opt, size="Q4_K_M")
    assert "gguf" in conflict(opt, size="1MB", runtime="llama.cpp").lower()
    assert opt.plan(qw.Recipe(size="1MB")).recipe.runtime == "transformers"
    at_odds = {"q_proj": {"bits": 8}, "k_proj": {"bits": 4}}
    assert "give them bits=8 and bits=4" in conflict(size="1MB", runtime="vllm", overrides=at_odds)
    with pytest.raises(SettingError, match="is for vllm, not llama"):
        narrow.plan(qw.Recipe(size="1MB", runtime="vllm"), runtime="llama.cpp")


def test_a_memory_holds_the_cache_too(narrow):
    short, long = (narrow.plan(qw.Recipe(memory="2MB", context=tokens)).ceiling for tokens in (16, 128))
    per_token = 2 * 2 * 2 * 32 + 4 * (512 + 4 * 128)  # keys and values of two blocks; logits and hidden units
    assert short.bytes == 2_000_000 - 16 * per_token and long.bytes == 2_000_000 - 128 * per_token
    [conflict] = narrow.plan(qw.Recipe(memory="100kB")).conflicts
    assert not narrow.plan(qw.Recipe(memory=re.search(r"Give (\S+) or more", conflict)[1])).conflicts


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2", "qwen3_5_text"])
def test_the_cache_is_counted_as_the_model_fills_it(family):
    model = family_model(family)
    cache = model(random_ids(1, 20), use_cache=True).past_key_values
    held = [getattr(layer, name, None) for layer in cache.layers for name in ("keys", "values")]
    assert cache_bytes(model.config, 20) == 2 * sum(each.numel() for each in held if each is not None)


def test_a_sliding_window_keeps_only_itself():
    config = AutoConfig.for_model("gemma2", num_hidden_layers=2, sliding_window=1024)
    assert cache_bytes(config, 8192) == cache_bytes(config, 1) // 2 * (8192 + 1024 + 512)


def test_a_sweep_checks_all_first_and_saves_a_ladder(narrow, tmp_path):
    before = [*narrow.variants]
    with pytest.raises(SettingError, match="smallest possible"):
        narrow.sweep(qw.Recipe(bits=3), qw.Recipe(size="1kB"))
    with pytest.raises(SettingError, match="'Q4_0' is not a recipe"):
        narrow.sweep("Q4_0")
    with pytest.raises(SettingError, match="'a' is taken"):
        narrow.sweep({"a": qw.Recipe()}, {"a": qw.Recipe(bits=3)})
    with pytest.raises(SettingError, match="no function"):
        narrow.sweep(qw.Recipe(), qw.Recipe(method="own"))
    assert [*narrow.variants] == before
    ladder = narrow.sweep([qw.Recipe(size="Q5_K_M")], {"three/bits": qw.Recipe(bits=3)}, out=tmp_path)
    large, small = ladder.values()
    assert [*ladder] == ["corrected-Q5_K_M", "three/bits"] and large.kl < small.kl
    assert ladder.plot().layout.yaxis.type == "log" and "three/bits" in narrow.results.latest("frontier")
    stem = f"{narrow.original.name}-Q5_K_M"
    assert (tmp_path / stem / f"{stem}.gguf").is_file() and len((tmp_path / "ladder.csv").read_text().splitlines()) == 3


def test_several_sizes_make_a_ladder_that_can_be_extended(run, tiny_folder, tmp_path):
    command = ["quantize", tiny_folder, "--samples", 4, "--card-windows", 2, "--out", "out"]
    made = json.loads(run(*command, "--size", "Q8_0, 110kB", "--json").out)["checkpoints"]
    files = [tmp_path / f"out/tiny-{size}/tiny-{size}.gguf" for size in ("Q8_0", "110kB")]
    assert [each["weight_bytes"] for each in made] == [file.stat().st_size for file in files]
    assert made[0]["kl"] < made[1]["kl"] and made[1]["weight_bytes"] <= made[1]["ceiling"] == 110_000
    assert f"FROM ./{files[1].name}" in files[1].with_name("Modelfile").read_text()
    assert qw.load(files[1].parent).recipe.to_dict() == made[1]["recipe"]

    assert "exists" in run(*command, "--size", "120kB", "--size", "110kB", status=2).err
    assert "saved as tiny-Q4_K_M" in run(*command, "--size", "q4_k,Q4_K_M", status=2).err
    assert "smallest possible" in run(*command, "--size", "120kB,1kB", status=2).err
    assert "'1,5GB'" in run(*command, "--size", "1,5GB", status=2).err
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        "tiny-Q8_0",
        "tiny-110kB",
        "ladder.csv",
        "ladder.html",
    }

    (tmp_path / "out/broken").mkdir()
    (tmp_path / "out/broken/qworkbench.json").write_text("{")
    table = run(*command, "--size", "120kB").out.split("on the frontier")[1]
    assert {*re.findall(r"tiny-(\w+)", table)} == {"Q8_0", "120kB", "110kB"} and "broken is not listed" in table
    assert "tiny-120kB" in (tmp_path / "out/ladder.html").read_text()


def test_a_ladder_that_was_stopped_goes_on(run, tiny_folder, tmp_path, monkeypatch):
    command = ["quantize", tiny_folder, "--method", "rtn", "--card-windows", 1, "--size", "1MB,110kB", "--out", "out"]
    with monkeypatch.context() as patch:
        patch.setattr(qw.Study, "remove", mock.Mock(side_effect=SettingError("Stopped.", "")))
        run(*command, "--samples", 2, status=2)
    first = (tmp_path / "out/tiny-1MB/tiny-1MB.gguf").stat()
    assert "exists" in run(*command, "--samples", 3, status=2).err  # which is another calibration
    assert "tiny-1MB was finished already" in run(*command, "--samples", 2).err
    assert (tmp_path / "out/tiny-1MB/tiny-1MB.gguf").stat().st_mtime_ns == first.st_mtime_ns
    assert len((tmp_path / "out/ladder.csv").read_text().splitlines()) == 3 and not [*tmp_path.glob("out/.*")]


def test_a_ladder_leaves_other_files_alone(run, tiny_folder, tmp_path):
    (tmp_path / "out/neighbour").mkdir(parents=True)
    (tmp_path / "out/neighbour/qworkbench.json").write_text("{}")
    (tmp_path / "out/ladder.csv").write_text("mine")
    assert "belongs to no ladder" in run("quantize", tiny_folder, "--size", "1MB,2MB", "--out", "out", status=2).err
    assert (tmp_path / "out/ladder.csv").read_text() == "mine"


@pytest.mark.parametrize("flags", [[], ["--format", "compressed-tensors"]])
def test_a_size_that_names_no_runtime_still_loads_in_one(run, flags, tmp_path):
    family_model("opt").bfloat16().save_pretrained(tmp_path / "opt")
    tiny_tokenizer().save_pretrained(tmp_path / "opt")
    least = smallest(qw.Study(tmp_path / "opt"), runtime="transformers")
    command = ["quantize", "opt", "--method", "rtn", "--samples", 2, "--card-windows", 0, "--out", "out", "--json"]
    assert "transformers" in json.loads(run(*command, "--size", least, *flags).out)["runs_in"]


def test_one_size_is_one_checkpoint_for_its_runtime(run, tiny_folder, tmp_path):
    flags = ["--memory", "400kB", "--context", 64, "--runtime", "vllm", "--samples", 4, "--card-windows", 0]
    made = json.loads(run("quantize", tiny_folder, *flags, "--out", "out", "--json").out)
    assert "vllm" in made["runs_in"] and 0.95 * made["ceiling"] < on_disk(tmp_path / "out") <= made["ceiling"] < 400_000


def test_rows_of_a_single_block_are_saved(tmp_path):
    study = study_of(hidden_size=32, intermediate_size=32)
    variant = study.quantize(qw.Recipe(size="1MB", method="rtn"))
    assert_same_weights(qw.load(variant.save(tmp_path / "out").path, device="cpu"), variant)
