"""`qworkbench doctor`: what is installed, what it runs on, and where its data comes from. It uses no network."""

import os
import platform
import shutil
import warnings
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import typer

from qworkbench.cli.options import Device, Json, print_json
from qworkbench.core.errors import QWorkbenchWarning, SettingError, TextError
from qworkbench.core.version import __version__

PACKAGES = (
    *("torch", "transformers", "accelerate", "safetensors", "huggingface_hub", "numba", "triton", "pyarrow"),
    *("gguf", "compressed-tensors", "ipywidgets", "anywidget", "plotly", "jupyterlab", "voila", "fastapi"),
)


Gpu = Annotated[bool, typer.Option("--gpu", help="Check the GPU's kernels, graphs and a small job against the CPU.")]


def doctor(device: Device = None, gpu: Gpu = False, as_json: Json = False) -> None:
    """Print versions, devices, the kernels in use, the memory limit and where the data comes from."""
    from qworkbench.core.display import Table, size
    from qworkbench.hardware.devices import pick_device

    chosen = pick_device(device)
    if gpu:
        raise typer.Exit(0 if _check_gpu(chosen, as_json) else 1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", QWorkbenchWarning)
        kernels = _kernels(chosen)
    report: dict[str, Any] = {
        "versions": _versions(),
        "device": str(chosen),
        "devices": _devices(),
        "kernels": kernels,
        "memory": _memory(chosen),
        "data": _data(),
        "notices": [str(each.message) for each in caught if issubclass(each.category, QWorkbenchWarning)],
    }
    if as_json:
        print_json(report)
        return

    def shown(key: str, value: Any) -> tuple[str, str]:
        words = "none" if value is None else size(value) if key.endswith("_bytes") else str(value)
        return f"  {key.removesuffix('_bytes').replace('_', ' ')}", words

    rows = []
    for section in ("versions", "devices", "kernels", "memory", "data"):
        heading = f"{section} on {chosen}" if section in ("kernels", "memory") else section
        rows += [("", ""), (heading.capitalize(), ""), *(shown(*fact) for fact in report[section].items())]
    print(Table((), rows[1:], [f"Notice: {notice}" for notice in report["notices"]]).text())


def _check_gpu(device: Any, as_json: bool) -> bool:
    """The report names no user and no path, so it can be posted as it is."""
    from dataclasses import asdict

    from tqdm import tqdm

    from qworkbench.cli.gpu_checks import check_device
    from qworkbench.core.display import Table

    if device.type == "cpu":
        raise SettingError(
            "There is no GPU to check: torch sees none, or the CPU was asked for.",
            "Install a build of torch for your GPU, and its driver. Without --gpu, this describes the machine.",
        )
    facts = {name: value for name, value in (_versions() | _devices()).items() if value} | {"checked": str(device)}
    outcomes = list(tqdm(check_device(device), "Checking", unit=" checks", leave=False, disable=None))
    failed = [each for each in outcomes if not each.passed]
    problems = {each.name: str(each.problem).replace(str(Path.home()), "~") for each in failed}
    if as_json:
        checks = [asdict(each) | {"problem": problems.get(each.name)} for each in outcomes]
        print_json({"machine": facts, "passed": not failed, "checks": checks})
        return not failed
    rows = [
        (
            each.name,
            "passed" if each.passed else "FAILED",
            "" if each.difference is None else f"{each.difference:.1e}",
            f"{each.limit:.1e}",
            f"{each.seconds:.1f}",
        )
        for each in outcomes
    ]
    notes = [f"{name}: {problem}" for name, problem in problems.items()]
    notes.append(
        f"{len(failed)} of {len(outcomes)} checks failed." if failed else f"All {len(outcomes)} checks passed."
    )
    print(Table((), [*facts.items()]).text(), end="\n\n")
    print(Table(("check", "result", "difference", "limit", "seconds"), rows, notes).text())
    return not failed


def _versions() -> dict[str, str | None]:
    versions: dict[str, str | None] = {"qworkbench": __version__, "python": platform.python_version()}
    for package in PACKAGES:
        versions[package] = None
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions | {"system": platform.platform()}


def _devices() -> dict[str, str]:
    import torch

    from qworkbench.core.display import size
    from qworkbench.hardware.jit import this_processor

    processor = this_processor()
    found = {"cpu": f"{processor.name}, {processor.instructions}, threads: {torch.get_num_threads()}"}
    for kind in ("cuda", "xpu"):
        backend = getattr(torch, kind)
        for index in range(backend.device_count() if backend.is_available() else 0):
            about = backend.get_device_properties(index)
            built = f", capability {about.major}.{about.minor}, CUDA {torch.version.cuda}" if kind == "cuda" else ""
            found[f"{kind}:{index}"] = f"{about.name}, {size(about.total_memory)}{built}"
    return found | ({"mps": "Apple GPU"} if torch.mps.is_available() else {})


def _kernels(device: Any) -> dict[str, str]:
    """What a small 4-bit model really gets here, once each kernel has been checked against its reference kernel."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    from qworkbench.grids.common.qparams import min_max_qparams
    from qworkbench.grids.common.scheme import Scheme
    from qworkbench.hardware.devices import place
    from qworkbench.inference.decoder_choice import choose_decoder
    from qworkbench.kernels.dispatch import product_for
    from qworkbench.layers.packed_linear import PackedLinear

    dtype = place(torch.bfloat16, 0, device, None).dtype
    config = LlamaConfig(
        vocab_size=256, hidden_size=256, intermediate_size=256, num_hidden_layers=1, num_attention_heads=4
    )
    with torch.random.fork_rng(devices=[]):
        model = LlamaForCausalLM(config).eval().requires_grad_(False).to(dtype)
    mlp = model.model.layers[0].mlp
    W = mlp.down_proj.weight.float()
    mlp.down_proj = PackedLinear(min_max_qparams(W, Scheme(4, 128, True), dtype).round(W), None)
    model.to(device)
    found = {
        use: product_for(mlp.down_proj.tiles, torch.zeros(rows, 256, dtype=dtype, device=device)).__name__
        for use, rows in (("one_token", 1), ("long_prompts", 512))
    }
    return found | {"decoding": choose_decoder(model, 16).path}


def _memory(device: Any) -> dict[str, int | None]:
    import psutil

    from qworkbench.hardware import devices
    from qworkbench.hardware.containers import container_limits

    total, container = psutil.virtual_memory().total, container_limits().memory
    return {
        "free_bytes": devices.free_memory(device),
        "host_limit_bytes": container or total,
        "container_limit_bytes": container,
    }


def _data() -> dict[str, Any]:
    from huggingface_hub import constants

    from qworkbench.data import web_corpora, wikitext

    scheme, _, address = constants.ENDPOINT.partition("://")
    hub = "offline, by HF_HUB_OFFLINE" if constants.HF_HUB_OFFLINE else f"{scheme}://{address.rpartition('@')[2]}"
    cache = Path(constants.HF_HUB_CACHE).absolute()
    found = {
        "hub": hub,
        "hub_cache": str(cache),
        "free_there_bytes": shutil.disk_usage(next(path for path in (cache, *cache.parents) if path.exists())).free,
        "wikitext2": f"{wikitext.REPOSITORY} on the hub; failing that, measures use the built-in text",
    }
    if folder := os.environ.get(wikitext.VARIABLE):
        try:
            splits = " and ".join(wikitext.wikitext_rows(part)[0] for part in (True, False))
            found["wikitext2"] = f"{folder} ({splits}), by {wikitext.VARIABLE}"
        except TextError as error:
            found["wikitext2"] = str(error)
    for name, (file, _) in (("c4", web_corpora.C4), ("pileval", web_corpora.PILEVAL)):
        found[name] = str(web_corpora.cached(file) or f"{file.repository} on the hub")
    return found
