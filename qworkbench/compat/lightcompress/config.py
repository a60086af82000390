"""A whole file: which model, which texts, the recipe, what to measure and what to save."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qworkbench.compat.lightcompress.methods import FINDINGS, findings_file
from qworkbench.compat.lightcompress.recipes import read_recipe
from qworkbench.compat.lightcompress.samples import PREPROCS, Samples
from qworkbench.compat.lightcompress.sections import Section, is_placeholder
from qworkbench.core.errors import SettingError
from qworkbench.core.files import CONFIG_BYTES, expanded, is_bare_name, plain_key, read_json, read_yaml
from qworkbench.grids.common.options import rounding_options
from qworkbench.models.structure.blocks import Structure
from qworkbench.recipe import Recipe

POSITIONS = ("pretrain", "transformed", "fake_quant", "fake_quant_wo_kv")
KINDS = ("ppl", "decode_ppl", "token_acc", "generate_only")
# Each switch's folder and format. None is the first format that holds the variant.
SWITCHES = {
    "save_trans": ("transformed_model", "dense"),
    "save_fake": ("fake_quant_model", "dense"),
    "save_vllm": ("vllm_quant_model", "compressed-tensors"),
    "save_sgl": ("sgl_quant_model", "compressed-tensors"),
    "save_lightllm": ("lightllm_quant_model", "compressed-tensors"),
    "save_autoawq": ("autoawq_quant_model", "awq"),
    "save_mlcllm": ("mlcllm_quant_model", "awq"),
    "save_autogptq": ("autogptq_quant_model", "gptq"),
    "save_quant": ("real_quant_model", None),
}
_CORPORA = {"wikitext2": "wikitext2", "c4": "c4", "pileval": "pileval", "pile": "pileval"}
_DTYPES = {"auto": None, "torch.half": "float16", "torch.float": "float32"} | {
    f"{prefix}{name}": name for prefix in ("torch.", "") for name in ("float16", "bfloat16", "float32")
}


@dataclass(frozen=True)
class Flags:
    """What the command line puts in place of the file's paths."""

    model: str | None = None
    calibration: str | None = None
    text: str | None = None
    out: Path | None = None


@dataclass(frozen=True)
class Measure:
    """One text of the section `eval`."""

    kind: str
    positions: tuple[str, ...]
    source: Any
    seq_len: int
    batch_size: int
    samples: int
    max_new_tokens: int
    as_chats: bool


@dataclass(frozen=True)
class Config:
    """saves: by switch, each checkpoint's folder. files: where AWQ's "scales" and "clips", and the "cache scales", go.

    lacks: what has to be given before it can run, such as a real path in place of a placeholder.
    """

    recipe: Recipe
    model: str | None
    dtype: str | None
    stream: bool
    samples: Samples | None
    measures: tuple[Measure, ...]
    saves: Mapping[str, Path]
    files: Mapping[str, Path]
    lacks: tuple[str, ...]
    notices: tuple[str, ...]


def read_config(path: Path, flags: Flags, structure: Structure | None = None, batches: int | None = None) -> Config:
    """OmniQuant's epochs are counted in the calibration's `batches`. Until they are known, a sample is one."""
    file, lacks = _open(path), list[str]()
    model = file.section("model")
    model.pass_over("type", "tokenizer_mode", "use_cpu_to_save_cuda_mem_for_catcher")
    place, written = flags.model, model.text("path")
    if not place and is_placeholder(written):
        lacks.append("model.path is missing or a placeholder. Give --model.")
    elif not place:
        place = written

    seed, calib = _seed(file), file.section("calib")
    recipe, findings = read_recipe(file, seed, structure, batches or calib.count("n_samples", 128))
    samples, save = None, file.section("save")
    if recipe.calibrated or save.switch("save_lightllm_kv_calib"):
        samples = _samples(calib, flags.calibration, seed, lacks)
    else:
        calib.pass_over(*calib.keys)
        if flags.calibration:
            file.notify(f"This recipe needs no calibration, so {flags.calibration} is not read.")
    entries = file.sections("eval")
    measures = [measure for entry in entries for measure in _measures(entry, flags.text, lacks)]
    if flags.text and not measures:
        file.notify(f"The config asks for no evaluation, so {flags.text} is not read.")
    stream = any([model.switch("block_wise_quant"), *(entry.switch("inference_per_block") for entry in entries)])

    saves, files = _saves(save, flags.out, lacks), _cache_file(save, recipe, flags.out, lacks)
    for kind, folder in findings.items():
        if flags.out or not is_placeholder(folder):
            files[kind] = findings_file(flags.out if flags.out and is_placeholder(folder) else str(folder), kind)
        else:
            lacks.append(f"quant.special.{FINDINGS[kind][1]} is missing or a placeholder. Give --out.")
    if flags.out and not saves and not files:
        file.notify(f"No save switch is on, so nothing is written to {flags.out}. Set one, such as save_vllm.")
    dtype = _DTYPES[model.choice("torch_dtype", _DTYPES, "auto")]
    notices = tuple(file.notices())
    return Config(
        recipe, place, dtype, stream, samples, tuple(measures), saves, files, (*dict.fromkeys(lacks),), notices
    )


def read_recipe_alone(path: Path, structure: Structure, batches: int) -> tuple[Recipe, list[str]]:
    """For a study that has its model and its texts already."""
    file = _open(path)
    recipe, findings = read_recipe(file, _seed(file), structure, batches)
    if others := [key for key in ("model", "calib", "eval", "save") if key in file]:
        others += [FINDINGS[kind][0] for kind in findings]
        file.notify(f"Only the recipe is taken. `qworkbench run` also follows {', '.join(others)}.")
    return recipe, file.notices()


def _open(path: Path) -> Section:
    content = read_yaml(expanded(path))
    if not isinstance(content, Mapping):
        raise SettingError(f"{path.name} is not a LightCompress config.", "Give a YAML file with a section `quant`.")
    file = Section(content)
    file.cannot_honour("sparse", "nothing is pruned here")
    file.cannot_honour("opencompass", "OpenCompass is not run from here")
    return file


def _seed(file: Section) -> int:
    return file.section("base").count("seed", 0, least=0, most=2**63 - 1)


def _samples(calib: Section, flag: str | None, seed: int, lacks: list[str]) -> Samples:
    calib.pass_over("bs", "padding", "load_from_txt")  # windows of one length are batched, so none is padded
    name = calib.text("name")
    if not calib and not flag:
        calib.notify("This recipe needs calibration and the config has no calib, so the built-in mixture is used.")
    return Samples(
        source=_source(calib, name, "", flag, "--calibration", lacks) if calib else flag,
        corpus=None if flag else name,
        count=calib.count("n_samples", 128),
        seq_len=calib.count("seq_len", None if calib else 512, least=2),
        preproc=calib.choice("preproc", PREPROCS, "wikitext2_gptq"),
        seed=calib.count("seed", seed, least=0),
        as_chats=calib.switch("apply_chat_template"),
    )


def _measures(entry: Section, flag: str | None, lacks: list[str]) -> list[Measure]:
    positions = []
    for position in entry.items("eval_pos"):
        if known := next((name for name in POSITIONS if plain_key(name) == plain_key(position)), None):
            positions.append(known)
        else:
            entry.notify(f"{entry.name('eval_pos')} has {position!r}, which is none of {', '.join(POSITIONS)}.")
    if not positions:
        entry.pass_over(*entry.keys)
        return []
    kind = entry.choice("type", KINDS, "ppl")
    entry.switch("eval_token_consist")  # the old way to ask for top-1 agreement, which every score has
    used = {"decode_ppl": ["num_samples"], "generate_only": ["num_samples", "max_new_tokens", "apply_chat_template"]}
    optional = ("bs", "num_samples", "max_new_tokens", "apply_chat_template")
    entry.pass_over(*(key for key in optional if key not in used.get(kind, ["bs"])))
    names = [str(name) for name in entry.items("name", "wikitext2")]
    in_folders = isinstance(entry.value("name"), list)
    return [
        Measure(
            kind=kind,
            positions=tuple(dict.fromkeys(positions)),
            source=_source(entry, name, name if in_folders else "", flag, "--text", lacks),
            seq_len=entry.count("seq_len", 2048, least=2),
            batch_size=entry.count("bs", 1),
            samples=entry.count("num_samples", 16),
            max_new_tokens=entry.count("max_new_tokens", 32),
            as_chats=entry.switch("apply_chat_template"),
        )
        for name in (names[:1] if flag else names)
    ]


def _source(section: Section, name: str | None, folder: str, flag: str | None, option: str, lacks: list[str]) -> Any:
    """The text, as a study takes it."""
    path, download, corpus = section.text("path"), section.switch("download"), _CORPORA.get(plain_key(name))
    if flag:
        return flag
    if not is_placeholder(path) and not (download and corpus):
        place = expanded(path) / folder
        return _custom(place / "samples.json", name) if (place / "samples.json").is_file() else str(place.absolute())
    if not corpus:
        lacks.append(f"{section.path} has neither a real path nor a name among {', '.join(_CORPORA)}. Give {option}.")
    elif not download:
        section.notify(f"{section.name('path')} is missing or a placeholder, so {corpus} is fetched by its name.")
    return corpus


def _custom(path: Path, name: str | None) -> list[str]:
    """The questions in a folder of LightCompress's own kind. For perplexity, their answers follow them."""
    records = read_json(path, 16 * CONFIG_BYTES)
    keys = ("question", "answer") if name == "custom_ppl" else ("question",)
    if not isinstance(records, list) or not all(isinstance(each, dict) and "question" in each for each in records):
        raise SettingError(f"{path} is not a list of questions.", 'Write [{"question": "..."}].')
    return ["".join(str(record.get(key) or "") for key in keys) for record in records]


def _cache_file(save: Section, recipe: Recipe, out: Path | None, lacks: list[str]) -> dict[str, Path]:
    if not save.switch("save_lightllm_kv_calib"):
        save.pass_over("lightllm_kv_cache_name")
        return {}
    cache = rounding_options("kv_cache", recipe.kv_cache) if recipe.kv_cache else None
    if not cache or not (cache.static or cache.per in ("tensor", "head")):
        save.refuse("save_lightllm_kv_calib", "It needs a quant.kvcache that is per_tensor or per_head.")
    name, folder = save.text("lightllm_kv_cache_name", "kv_cache_calib.json"), _folder(save, out, lacks)
    if not is_bare_name(name):
        save.refuse("lightllm_kv_cache_name", "Give a file's name, without a folder.")
    return {"cache scales": folder / name} if folder else {}


def _folder(save: Section, out: Path | None, lacks: list[str]) -> Path | None:
    if out or not is_placeholder(save.text("save_path")):
        return expanded(out or save.text("save_path"))
    lacks.append("save.save_path is missing or a placeholder. Give --out.")
    return None


def _saves(save: Section, out: Path | None, lacks: list[str]) -> dict[str, Path]:
    save.cannot_honour("save_trtllm", "TensorRT-LLM's engines are not built here")
    save.pass_over("trtllm_cfg", "save_fp")
    save.text("save_path")  # it is known even where no switch needs it
    switches = [switch for switch in SWITCHES if save.switch(switch)]
    folder = _folder(save, out, lacks) if switches else None
    return {switch: folder / SWITCHES[switch][0] for switch in switches} if folder else {}
