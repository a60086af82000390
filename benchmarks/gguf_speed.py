"""What one weight of each GGUF type costs llama.cpp to decode, relative to Q4_0. The size search goes by this.

    python benchmarks/gguf_speed.py --llama-cpp BIN    # a build for this CPU

Each file is a Llama whose matrices are all of one type, and all zeros: llama.cpp's products take no shortcuts.
"""

import argparse
import json
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import gguf
import numpy as np

TYPES = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS IQ3_S IQ3_XXS IQ2_S IQ2_XS IQ2_XXS".split()  # noqa: SIM905
WIDTH, MLP, BLOCKS, VOCABULARY = 2048, 6144, 4, 256


def write(path: Path, kind: gguf.GGMLQuantizationType) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(512)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(MLP)
    writer.add_block_count(BLOCKS)
    writer.add_head_count(16)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(VOCABULARY)
    writer.add_tokenizer_model("none")
    shapes = dict.fromkeys(["attn_q", "attn_k", "attn_v", "attn_output"], (WIDTH, WIDTH))
    shapes |= {"ffn_gate": (MLP, WIDTH), "ffn_up": (MLP, WIDTH), "ffn_down": (WIDTH, MLP)}
    writer.add_tensor("token_embd.weight", np.ones((VOCABULARY, WIDTH), np.float16))
    writer.add_tensor("output_norm.weight", np.ones(WIDTH, np.float32))
    for block in range(BLOCKS):
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{block}.{name}.weight", np.ones(WIDTH, np.float32))
        for name, shape in shapes.items():
            zeros = np.zeros(gguf.quant_shape_to_byte_shape(shape, kind), np.uint8)
            writer.add_tensor(f"blk.{block}.{name}.weight", zeros, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def tokens_per_second(programs: Path, path: Path, threads: int, tokens: int = 16) -> float:
    """The best of five."""
    options = ["-m", path, "-p", 0, "-n", tokens, "-r", 5, "-t", threads, "-o", "json"]
    done = subprocess.run([programs / "llama-bench", *map(str, options)], check=True, capture_output=True)
    return max(json.loads(done.stdout)[0]["samples_ts"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--llama-cpp", type=Path, required=True, help="the folder with llama-bench")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    speeds = {}
    with TemporaryDirectory() as folder:
        for name in TYPES:
            write(path := Path(folder) / "model.gguf", gguf.GGMLQuantizationType[name])
            speeds[name] = tokens_per_second(args.llama_cpp, path, args.threads)
            print(f"{name:8} {speeds[name]:6.1f} tokens/s  {speeds[TYPES[0]] / speeds[name]:.2f}", flush=True)


if __name__ == "__main__":
    main()
