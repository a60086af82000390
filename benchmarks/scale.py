"""How `qworkbench quantize` grows with the model and the text: peak memory and time, on random Llamas.

    python benchmarks/scale.py [large] [size] [depth] [tokens]

Each run is a process of its own, from loading to the checked save. Its peak is the system's count of resident
memory, which includes Python, torch, and any pages of files that are mapped. "large" and "size" need 9 GB of disk.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

VOCABULARY = 32000
SEQ_LEN = 512


def write_llama(folder: Path, width: int, mlp: int, heads: int, kv_heads: int, blocks: int) -> int:
    """One file for each block, so that the model is never in memory. Returns its size in bfloat16."""
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=mlp,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        num_hidden_layers=blocks,
        dtype=torch.bfloat16,
    )
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: p.shape for name, p in LlamaForCausalLM(config).named_parameters()}
    files = {name: f"part-{name.split('.')[2] if '.layers.' in name else 'ends'}.safetensors" for name in shapes}
    torch.manual_seed(0)
    for file in dict.fromkeys(files.values()):
        own = {name: shape for name, shape in shapes.items() if files[name] == file}
        tensors = {n: (0.02 * torch.randn(s) if len(s) > 1 else torch.ones(s)).bfloat16() for n, s in own.items()}
        save_file(tensors, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))

    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "th"]  # GGUF needs a merge
    letters = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [("t", "h")]))
    letters.pre_tokenizer, letters.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(folder)
    return 2 * sum(shape.numel() for shape in shapes.values())


def quantize(model: Path, samples: int, *flags: str, seq_len: int = SEQ_LEN) -> tuple[int, dict]:
    """The peak in bytes, and what the command reports. Its "seconds" are those of calibrating and solving."""
    ids = torch.randint(VOCABULARY, (samples, seq_len), generator=torch.Generator().manual_seed(0))
    (model / "ids.json").write_text(json.dumps(ids.tolist()))
    arguments = [model, "--out", model.with_name("out"), "--overwrite", "--calibration", model / "ids.json", *flags]
    arguments += ["--device", "cpu", "--card-windows", 0]
    command = [sys.executable, "-m", "qworkbench", "quantize", *map(str, arguments), "--json"]
    # A child's count starts from its parent's size, so it is started by a small process in between.
    middle = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True); "
    middle += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    output = subprocess.run([sys.executable, "-c", middle, *command], stdout=subprocess.PIPE, text=True, check=True)
    record, _, peak = output.stdout.rstrip().rpartition("\n")
    return int(peak) * (1 if sys.platform == "darwin" else 1024), json.loads(record)


def large(folder: Path, blocks: int = 44) -> None:
    whole = write_llama(folder / "model", 2048, 5632, 32, 4, blocks)
    limit = int(0.6 * whole * 44 / blocks)
    peak, made = quantize(folder / "model", 8, "--max-memory", str(limit))  # the plan chooses how to keep to it
    print(f"{whole / 2e9:.2f}B parameters, {whole / 1e9:.2f} GB in bfloat16")
    print(f"peak {peak / 1e9:.2f} GB ({peak / whole:.0%}), {made['seconds']:.0f} s")


def size(folder: Path, blocks: int = 44, method: str = "rtn", samples: int = 1, seq_len: int = 64) -> None:
    """The same model, fitted to 30% of its bytes for llama.cpp. With the default method and text it takes an hour."""
    whole = write_llama(folder / "model", 2048, 5632, 32, 4, blocks)
    flags = [
        "--size",
        str(int(0.3 * whole)),
        "--runtime",
        "llama.cpp",
        "--method",
        method,
        "--stream",
        "--max-memory",
        "2.48GB",
    ]
    peak, made = quantize(folder / "model", samples, *flags, seq_len=seq_len)
    print(f"{whole / 1e9:.2f} GB to {made['weight_bytes']:,} bytes of {made['format']}, under {made['ceiling']:,}")
    print(f"peak {peak / 1e9:.2f} GB ({peak / whole:.0%}), {made['seconds']:.0f} s")


def depth(folder: Path) -> None:
    peaks = []
    for blocks in (8, 32):
        write_llama(folder / str(blocks), 576, 1536, 9, 3, blocks)
        peaks.append(quantize(folder / str(blocks), 8, "--stream")[0])
        print(f"{blocks} blocks: peak {peaks[-1] / 1e9:.3f} GB")
    print(f"4 times the depth takes {peaks[1] / peaks[0]:.2f} times the memory")


def tokens(folder: Path) -> None:
    write_llama(folder / "model", 576, 1536, 9, 3, 8)
    few, some, many = (quantize(folder / "model", samples, "--stream")[1]["seconds"] for samples in (8, 44, 80))
    print(f"8, 44 and 80 samples: {few:.1f}, {some:.1f} and {many:.1f} s")
    print(f"10 times the tokens take {many / few:.1f} times as long")
    print(f"the last 36 samples cost {(many - some) / (some - few):.2f} times what the 36 before them did")


def main() -> None:
    parts = {part.__name__: part for part in (large, size, depth, tokens)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=[*parts], help=", ".join(parts))
    for name in parser.parse_args().parts:
        with tempfile.TemporaryDirectory(dir=os.environ.get("QWORKBENCH_SCRATCH")) as folder:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
