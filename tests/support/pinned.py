"""The cases whose outputs are pinned, and how each is observed. Only the public API and saved files are used.

Models and tokens are made from integers, so they are the same on every machine. To record again, after a change
that is meant to move an output, name its cases, or none for all:

    python tests/support/pinned.py weights/gptq 'measures/*'

This file imports no other test, so with an older release on PYTHONPATH it records what that release does.
"""

import hashlib
import json
import re
import sys
import tempfile
import warnings
import zlib
from collections.abc import Mapping
from fnmatch import fnmatch
from functools import cache
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import qworkbench as qw

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"
RECORDS = FIXTURES / "pinned"
# Where digests cannot be compared, so many values are, from the layers that no earlier rounding reaches.
SAMPLES = 64
FIRST_LAYERS = re.compile(r"\.0\.(self_attn\.[qkv]_proj|attn\.c_attn|attn_[qkv]+)\.")

# Models and tokens

LLAMA = {"model_type": "llama", "intermediate_size": 128, "num_key_value_heads": 2}
MODELS = {
    "llama": LLAMA,
    "tied": {**LLAMA, "tie_word_embeddings": True},
    "bfloat16": {**LLAMA, "dtype": "bfloat16"},
    "wide": {**LLAMA, "intermediate_size": 256},  # down_proj is wide enough for the K grids
    "qwen2": {**LLAMA, "model_type": "qwen2"},
    "mixtral": {**LLAMA, "model_type": "mixtral", "intermediate_size": 64, "num_local_experts": 3},
    "gpt2": {"model_type": "gpt2"},
}


def integers(name, below, shape):
    """numpy promises never to change what RandomState draws."""
    return np.random.RandomState(zlib.crc32(name.encode())).randint(below, size=shape)


def bell(name, shape):
    """Nearly normal, with a deviation of 1.15, and exact in float32."""
    return torch.tensor(integers(name, 2**16, (4, *shape)).sum(0) / 2**15 - 4, dtype=torch.float32)


def model(name, **changes):
    sizes = {"vocab_size": 512, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    others = {"max_position_embeddings": 128, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    made = AutoModelForCausalLM.from_config(AutoConfig.for_model(**sizes | others | MODELS[name] | changes))
    for key, parameter in made.named_parameters():
        values = bell(key, parameter.shape) / 16
        if parameter.dim() == 1 and key.endswith("weight"):  # a norm, with a few outliers for AWQ to find
            values += 1
            values[3::29] *= 4
        parameter.data.copy_(values)
    return made.eval()


@cache
def tokenizer():
    return AutoTokenizer.from_pretrained(FIXTURES / "v1-study" / "original")


CALIBRATION = (2 + integers("calibration", 509, (12, 48))).tolist()
HELD_OUT = (2 + integers("held out", 509, (6, 48))).tolist()


def study_of(name="llama", **changes):
    study = qw.Study(model(name, **changes), tokenizer=tokenizer(), device="cpu")
    study.calibrate(CALIBRATION)
    return study


# Cases. Each is a recipe's settings, with the name of its `model` if that is not "llama".

TUNED = {"steps": 4, "max_tokens": 192}
FLOAT_ENDS = {"skip": ["embed_tokens", "lm_head"]}
K_GRIDS = {
    grid: {"model": "wide", "grid": "q8_0", "overrides": {"down_proj": {"grid": grid}}} for grid in ("q4_k", "q6_k")
}
STACKS = [
    *("rtn", "clip", "hqq", "gptq", "corrected", "guided", "own", "descent", "awq", "smoothquant", "quarot"),
    *("awq+float", "awq+gptq", "clip+gptq", "hqq+gptq", "smoothquant+corrected", "quarot+awq+gptq+descent"),
]
WEIGHTS = {
    **{method: {"method": method, "bits": 3, "group_size": 32} for method in STACKS},
    "omniquant": {"method": "omniquant", "bits": 3, **TUNED},
    "awq+omniquant": {"method": "awq+omniquant", "awq_clip": "range", "augmented_loss": True, **TUNED},
    "autoround": {"method": "autoround", "bits": 3, "learning_rate": 0.05, **TUNED},
    "gptq+autoround": {"method": "gptq+autoround", "symmetric": False, "learning_rate": 0.05, **TUNED},
    "default": {},
    "guided with its own text": {"method": "guided+descent", "sweeps": 1, "own_tokens": 256},
    "awq by weights too": {"method": "awq", "awq_scales": "both", "symmetric": False, "mirrored_clip": True},
    "random rotation": {"model": "tied", "method": "quarot", "rotation": "random", "seed": 3},
    # Grids
    **{grid: {"grid": grid} for grid in ("nf4", "fp8", "fp8_e5m2", "fp4", "mxfp4", "nvfp4")},
    **{grid: {"grid": grid, **FLOAT_ENDS} for grid in ("q4_0", "q4_1", "q5_0")},
    **{grid: K_GRIDS[grid] | FLOAT_ENDS for grid in K_GRIDS},
    "tables by rtn": {
        "method": "rtn",
        "overrides": {
            **{"q_proj": {"grid": "nf4"}, "k_proj": {"grid": "fp8"}, "v_proj": {"grid": "fp8_e5m2"}},
            **{"o_proj": {"grid": "fp4"}, "gate_proj": {"grid": "mxfp4"}, "up_proj": {"grid": "nvfp4"}},
        },
    },
    **{
        f"gguf grids by {method}": {
            **{"model": "wide", "method": method, "grid": "q8_0", **FLOAT_ENDS},
            "overrides": {
                **{"q_proj": {"grid": "q4_0"}, "k_proj": {"grid": "q4_1"}, "v_proj": {"grid": "q5_0"}},
                **{"0.mlp.down_proj": {"grid": "q4_k"}, "1.mlp.down_proj": {"grid": "q6_k"}},
            },
        }
        for method in ("rtn", "awq+gptq+descent")
    },
    "every width": {
        **{"method": "rtn", "skip": ["1.mlp"]},
        "overrides": {
            **{"q_proj": {"bits": 2}, "k_proj": {"bits": 5, "symmetric": False}, "v_proj": {"bits": 6}},
            **{"o_proj": {"bits": 7, "group_size": 16}, "up_proj": {"bits": 8, "group_size": "channel"}},
        },
    },
    "asymmetric": {"bits": 2, "symmetric": False, "group_size": 32},
    "per channel": {"method": "gptq", "group_size": "channel", "symmetric": False},
    "natural order": {"method": "gptq", "act_order": False, "static_groups": False, "group_size": 32},
    "scattered groups": {"method": "gptq", "static_groups": False, "group_size": 32},
    "no propagation": {"method": "gptq", "propagate": "none", "damping": 0.05},
    "propagation between blocks": {"method": "gptq", "propagate": "between_blocks"},
    "grid options": {
        "method": "gptq",
        "overrides": {
            "q_proj": {"grid_options": "rows=all+fit=mse"},
            "k_proj": {"grid_options": "heads=2+codes=-7:7"},
            "v_proj": {"grid_options": "float_zeros", "symmetric": False},
            "o_proj": {"grid_options": "fit=hqq+hqq_rounds=5", "symmetric": False},
            "down_proj": {"grid_options": "via=120"},
        },
    },
    "groups down the columns": {"method": "rtn", "group_size": "channel", "grid_options": "down=16"},
    "float columns": {"method": "gptq", "group_size": "channel", "grid_options": "float_columns=4"},
    # Activations and the KV cache
    "w8a8": {"method": "smoothquant+gptq", "bits": 8, "activations": "int8"},
    "static fp8": {"method": "rtn", "grid": "fp8", "activations": "fp8", "static_activations": True},
    "static mse": {
        "method": "rtn",
        "activations": "int6+asymmetric",
        "static_activations": True,
        "static_range": "mse",
    },
    "w4a4kv4": {"method": "quarot+gptq", "online_rotations": True, "activations": "int4", "kv_cache": "int4"},
    "static cache": {"method": "rtn", "activations": "int6+per=32+clip=0.9", "kv_cache": "int4+static=max"},
    # Budgets and other models
    "budget": {"target_bits": 3.9, "overrides": {"0.mlp.down_proj": {"bits": 4}}},
    "fused budget": {"method": "gptq", "target_bits": 4.6, "widths": [2, 4, 8], "fused_alike": True},
    "bfloat16": {"model": "bfloat16", "method": "awq+corrected"},
    "qwen2": {"model": "qwen2", "method": "awq+gptq"},
    "experts": {"model": "mixtral"},
    "experts by awq": {"model": "mixtral", "method": "awq+gptq"},
    "gpt2": {"model": "gpt2"},
    "gpt2 by awq": {"model": "gpt2", "method": "awq+gptq", "symmetric": False},
}
HEADS = {
    "head": {"head_bits": 4},
    "head by rtn": {"method": "rtn", "head_bits": 3, "embedding_bits": 4},
    "tied": {"model": "tied", "method": "gptq", "bits": 8, "embedding_bits": 4},
    "rotated": {"method": "quarot+gptq", "bits": 8, "head_bits": 4},
    "gguf": {"model": "tied", "grid": "q4_0"},
}
RTN = {"method": "rtn", "group_size": 32}
MIXED = {"overrides": {"q_proj": {"bits": 8}, "down_proj": {"bits": 3}}}
FILES = {
    "compressed-tensors": {**RTN, **MIXED, "format": "compressed-tensors"},
    "compressed-tensors asymmetric": {**RTN, "model": "bfloat16", "symmetric": False, "format": "compressed-tensors"},
    "compressed-tensors w8a8": {"method": "rtn", "bits": 8, "activations": "int8", "format": "compressed-tensors"},
    "compressed-tensors experts": {**RTN, "model": "mixtral", "format": "compressed-tensors"},
    **{
        f"compressed-tensors {grid}": {"method": "rtn", "grid": grid, "format": "compressed-tensors"}
        for grid in ("fp8", "nvfp4", "mxfp4")
    },
    "gptq": {**RTN, **MIXED, "model": "bfloat16", "format": "gptq"},
    "gptq asymmetric": {**RTN, "model": "gpt2", "symmetric": False, "format": "gptq"},
    "gptq scattered": {**WEIGHTS["scattered groups"], "format": "gptq"},
    "awq": {**RTN, "model": "qwen2", "symmetric": False, "format": "awq"},
    "gguf": {**WEIGHTS["gguf grids by rtn"], "format": "gguf"},
    "gguf from integers": {**RTN, "model": "qwen2", "format": "gguf"},
    "gguf gpt2": {"model": "gpt2", "method": "rtn", "grid": "q5_0", "format": "gguf"},
    "qworkbench": {**WEIGHTS["tables by rtn"], "kv_cache": "int8", "format": "qworkbench"},
}
PLANS = {
    **{f"{name}, in any format": WEIGHTS[name] for name in WEIGHTS},
    **{f"head: {name}": HEADS[name] for name in HEADS},
    **{f"file: {name}": FILES[name] for name in FILES},
    "dense": {"format": "dense"},
    "groups that do not divide": {"group_size": 48},
    "a pattern that matches nothing": {"skip": ["nothing"]},
    "5 bits as gptq": {"bits": 5, "format": "gptq"},
    "3 bits as awq": {"bits": 3, "format": "awq"},
    "nf4 as compressed-tensors": {"grid": "nf4", "format": "compressed-tensors"},
    "gpt2 as compressed-tensors": {"model": "gpt2", "format": "compressed-tensors"},
    "3 bits as gguf": {"bits": 3, "format": "gguf"},
    "q4_k on narrow layers": {"model": "wide", "grid": "q4_k"},
    "mixed widths in vllm": {**MIXED, "runtime": "vllm"},
    "a tied head in transformers": {"model": "tied", "head_bits": 8, "runtime": "transformers"},
    "hqq in llama.cpp": {"method": "hqq", "runtime": "llama.cpp"},
}


def split(case):
    """A case's model, recipe, and what it says of where the result goes."""
    settings = dict(case)
    target = {key: settings.pop(key) for key in ("format", "runtime") if key in settings}
    return settings.pop("model", "llama"), qw.Recipe(**settings), target


def halfway_solver(W, H, nearest):
    """For the method "own": half of each column's error goes to the next."""
    for column in range(W.shape[1]):
        rounded = nearest(W[:, column], column)
        W[:, column + 1 : column + 2] += (W[:, column] - rounded)[:, None] / 2
        W[:, column] = rounded
    return W


def quantized(study, recipe, **options):
    return study.quantize(recipe, **options, **{"solver": halfway_solver} if recipe.method == "own" else {})


# Observing


def digest(tensors):
    found = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        found.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        found.update(tensor.detach().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy())
    return found.hexdigest()[:16]


@cache
def arithmetic():
    """A digest of how this machine and these libraries round. It runs nothing of ours."""
    found = {}
    for name in ("llama", "mixtral", "gpt2"):
        stock, ids = model(name), torch.tensor(CALIBRATION)
        output = stock(input_ids=ids, labels=ids)
        output.loss.backward()
        found |= {f"{name} logits": output.logits, f"{name} gradient": stock.get_input_embeddings().weight.grad}
    X = bell("inputs", (576, 128))
    H = X.T @ X
    factor = torch.linalg.cholesky(H)
    found |= {"inverse": torch.cholesky_inverse(factor), "qr": torch.linalg.qr(H.double()).Q, "power": X.abs() ** 0.7}
    found |= {"normal": torch.randn(64, 64, generator=torch.Generator().manual_seed(0)), "sum": X.square().sum(1)}
    return digest(found)


def saved_tensors(folder):
    if (folder / "model.gguf").exists():
        stored = gguf.GGUFReader(folder / "model.gguf").tensors
        return {f"{each.name} {each.tensor_type.name}": torch.tensor(np.array(each.data)) for each in stored}
    found = {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}
    if (simulation := folder / "simulation.json").exists():  # calibrated ranges are the long numbers in it
        ranges = {float(number) for number in re.findall(r"-?\d+\.\d{5,}", simulation.read_text(encoding="utf-8"))}
        found["ranges"] = torch.tensor(sorted(ranges), dtype=torch.float64)
    return found


def sample(tensors):
    """A few values from every tensor in turn."""
    names = sorted(tensors)
    chosen = [tensors[names[place % len(names)]].flatten() for place in range(SAMPLES)]
    places = integers("sample", 2**30, SAMPLES)
    return [float(f"{values[place % len(values)].item():.5g}") for values, place in zip(chosen, places, strict=True)]


def describe(tensors):
    """Stored tensors, exactly and roughly."""
    layout = {name: [str(tensor.dtype), list(tensor.shape)] for name, tensor in sorted(tensors.items())}
    first = {name: tensor for name, tensor in tensors.items() if FIRST_LAYERS.search(name) and tensor.numel() >= 256}
    return {
        "layout": hashlib.sha256(json.dumps(layout).encode()).hexdigest()[:16],
        "digest": digest(tensors),
        "sample": sample(first),
    }


def observe_weights(case, folder, recipe_file=None):
    """A dense save holds scale × (code − zero) and every float tensor. Rounded activations need our own format."""
    name, recipe, _ = split(case)
    study = study_of(name)
    variant = quantized(study, qw.Recipe.open(recipe_file) if recipe_file else recipe, name="pinned")
    variant.save(folder / "saved", format="qworkbench" if recipe.activations or recipe.kv_cache else "dense")
    return {
        "recipe.json": json.loads((folder / "saved" / "recipe.json").read_text(encoding="utf-8")),
        "kind": variant.kind,
        "bits_per_weight": variant.bits_per_weight,
        "kl": study.perplexity(text=HELD_OUT)["pinned"].kl,
        **describe(saved_tensors(folder / "saved")),
    }


def observe_file(case, folder):
    name, recipe, target = split(case)
    study_of(name).quantize(recipe).save(folder / "saved", **target)
    config = folder / "saved" / "config.json"
    declared = json.loads(config.read_text(encoding="utf-8"))["quantization_config"] if config.exists() else {}
    declared = {key: value for key, value in declared.items() if key not in ("version", "meta")}
    return {"quantization_config": declared, **describe(saved_tensors(folder / "saved"))}


planning_study = cache(study_of)


def observe_plan(case, folder=None):
    name, recipe, target = split(case)
    plan = planning_study(name).plan(recipe, **target)
    layers = {}
    for layer, scheme in plan.layers.items():
        layers.setdefault(f"{scheme.grid} {scheme.bits} {scheme.group_size} {scheme.symmetric}", []).append(layer)
    return {
        **{key: getattr(plan, key) for key in ("format", "bytes", "original_bytes", "bits_per_weight", "share")},
        "recipe": plan.recipe.to_dict(),
        "layers": {key: [len(names), zlib.crc32(" ".join(sorted(names)).encode())] for key, names in layers.items()},
        "conflicts": [str(conflict) for conflict in plan.conflicts],
        "suggestion": plan.suggestion and plan.suggestion.to_dict(),
    }


# The figures of each kind of result, by the attributes that hold them.


def fields(names, **deeper):
    def read(result):
        found = {name: getattr(result, name) for name in names.split()}
        return found | {name: reader(getattr(result, name)) for name, reader in deeper.items()}

    return read


def each(reader):
    def read(many):
        return {key: reader(many[key]) for key in many} if isinstance(many, Mapping) else [*map(reader, many)]

    return read


FIGURES = {
    "activations": fields("samples tokens", layers=each(fields("rms peak outliers"))),
    "layer_errors": each(fields("accumulated local weight stream")),
    "layer_detail": fields("layer counts group rounded_group activation channel_error weight_error"),
    "perplexity": each(fields("tokens perplexity perplexity_stderr kl kl_stderr top1_agreement top1_stderr")),
    "chat": each(fields("mode prompt_ids token_ids text finish")),
    "speed": each(each(fields("first_token_ms decode_tokens_per_s peak_memory_gb path"))),
    "partings": each(list),
    "playground": fields("layer weights rounded levels bits_per_weight error"),
    "microscope": fields("layer activation salient protection", trials=each(fields("output_error weight_error"))),
    "gptq_step": fields("layer done channels before now gptq_error rtn_error"),
    "calibration_curve": lambda curve: [curve.rtn, *map(each(fields("tokens held_out seen")), curve.curves.values())],
    "allocation": fields("bits_per_weight bytes widths harm pinned"),
    "frontier": each(fields("bytes kl kl_stderr")),
    "sensitivity": fields("variant estimate block_estimate only all_but whole"),
    "tokens": fields("variant ids kl worst"),
    "blame": fields("variant token kl repairs"),
    "repair": fields("variant before layers bits token_kl text_kl held_out_kl bytes"),
    "ratings": each(fields("rating interval wins ties losses")),
}


def plain(value):
    """As JSON holds it. Of a long array, 16 values at even steps are enough."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray):
        return plain(value.flatten()[:: max(1, value.size // 16)].tolist())
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    value = value.item() if isinstance(value, np.generic) else value
    return float(f"{value:.7g}") if isinstance(value, float) else value


def figures(kind, result):
    return plain(FIGURES[kind](result))


def assert_same_figures(found, expected, rel, place=""):
    if isinstance(expected, dict):
        assert found.keys() == expected.keys(), place
        for key in expected:
            assert_same_figures(found[key], expected[key], rel, f"{place}/{key}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), place
        for index, pair in enumerate(zip(found, expected, strict=True)):
            assert_same_figures(*pair, rel, f"{place}/{index}")
    else:
        near = pytest.approx(expected, rel=rel, abs=rel / 1000) if isinstance(expected, float) else expected
        assert found == near, f"{place} is {found}, and was {expected}"


LAYER = "layers.1.mlp.down_proj"
CHAT = [{"role": "user", "content": "Why is the sky blue?"}, {"role": "assistant", "content": "It scatters light."}]


def blamed(study):
    return study.blame(study.tokens(CHAT, "w3").worst[0])


def voted(study):
    for winner in ("original", "original", "w3"):
        match = study.arena.ask("Hello", "original", "w3", max_new_tokens=6)
        reply = study.chat("Hello", "w3", max_new_tokens=6)[winner].text
        study.arena.vote("a" if match.a == reply else "b")
    return study.arena.ratings()


MEASURES = {
    "activations": lambda study: study.activations(3),
    "layer_errors": lambda study: study.layer_errors(text=HELD_OUT),
    "layer_detail": lambda study: study.layer_detail("w3", LAYER, text=HELD_OUT),
    "perplexity": lambda study: study.perplexity(text=HELD_OUT),
    "perplexity with a stride": lambda study: study.perplexity(text=HELD_OUT, seq_len=16, stride=8, windows=9),
    "chat": lambda study: study.chat("Hello", max_new_tokens=6),
    "chat by sampling": lambda study: study.chat("Hello", max_new_tokens=6, temperature=0.8, top_p=0.9, seed=1),
    "partings": lambda study: study.partings(prompts=["Hello", "Name a river.", "Why?"], max_new_tokens=6),
    "playground": lambda study: study.playground(LAYER, row=2, group=1, bits=3, group_size=32, clip=0.8),
    "allocation": lambda study: study.allocate(qw.Recipe(method="rtn", target_bits=4.5)),
    "sensitivity": lambda study: study.sensitivity("w3", measure="layers.1", text=HELD_OUT),
    "tokens": lambda study: study.tokens(CHAT, "w3"),
    "blame": blamed,
    "ratings": voted,
    # These take no text, and read the built-in held-out one.
    "microscope": lambda study: study.microscope(LAYER, methods=["rtn", "clip", "hqq", "awq", "gptq+descent"], bits=3),
    "gptq_step": lambda study: study.gptq_step(LAYER, columns=5),
    "calibration_curve": lambda study: study.calibration_curve(LAYER),
    "frontier": lambda study: study.frontier(),
    "repair": lambda study: (blamed(study), study.repair(2))[1],
}


def observe_measure(name):
    """On variants that were rounded to nearest, so that they are the same on every machine."""
    study = study_of()
    study.quantize(qw.Recipe(method="rtn", bits=3), name="w3")
    study.quantize(qw.Recipe(method="rtn", grid="nf4", skip=["0.mlp"]), name="nf4")
    return {"figures": figures(name.split()[0], MEASURES[name](study))}


# Recording

GROUPS = {
    "weights": (WEIGHTS, lambda name, folder: observe_weights(WEIGHTS[name], folder)),
    "heads": (HEADS, lambda name, folder: observe_weights(HEADS[name], folder)),
    "files": (FILES, lambda name, folder: observe_file(FILES[name], folder)),
    "plans": (PLANS, lambda name, folder: observe_plan(PLANS[name])),
    "measures": (MEASURES, lambda name, folder: observe_measure(name)),
}


def recorded(group):
    file = RECORDS / f"{group}.json"
    return json.loads(file.read_text(encoding="utf-8")) if file.exists() else {}


def write(file, cases):
    """One case on each line, so that a diff shows which have moved."""
    lines = [f"{json.dumps(name)}: {json.dumps(case, separators=(',', ':'))}" for name, case in cases.items()]
    file.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def record(patterns):
    for group, (cases, observe) in GROUPS.items():
        known = recorded(group)
        for name in cases:
            if any(fnmatch(f"{group}/{name}", pattern) for pattern in patterns):
                print(f"{group}/{name}")
                with tempfile.TemporaryDirectory() as folder:
                    known[name] = observe(name, Path(folder))
                if "digest" in known[name]:
                    known[name]["arithmetic"] = arithmetic()
        write(RECORDS / f"{group}.json", {name: known[name] for name in cases if name in known})


if __name__ == "__main__":
    warnings.simplefilter("ignore", qw.QWorkbenchWarning)
    torch.set_num_threads(1)
    record(sys.argv[1:] or ["*"])
