"""Time decoding and prefill in another runtime, one sequence at a time, and print the median rates as JSON.

    python benchmarks/peers/timing.py transformers MODEL --dtype bfloat16
    PYTHON benchmarks/peers/timing.py llama.cpp FLOAT.gguf

`decode.py` runs this. For llama.cpp, PYTHON has llama-cpp-python, and the file is first quantized to Q4_0.
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import NamedTuple

TRIALS = 3


class Runtime(NamedTuple):
    """`decode` gives tokens a second, without the time for its prompt. `prefill` only reads its tokens."""

    decode: Callable[[list[int], int], float]
    prefill: Callable[[list[int]], object]
    bytes: int


def in_transformers(args: argparse.Namespace) -> Runtime:
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(args.threads)
    torch.set_grad_enabled(False)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype)

    def decode(prompt: list[int], count: int) -> float:
        moments = []

        def note_the_time(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:  # called once for each token
            moments.append(perf_counter())
            return scores

        length = {"min_new_tokens": count, "max_new_tokens": count}
        model.generate(torch.tensor([prompt]), do_sample=False, logits_processor=[note_the_time], **length)
        return (len(moments) - 1) / (moments[-1] - moments[0])

    return Runtime(decode, lambda ids: model(torch.tensor([ids]), logits_to_keep=1), model.get_memory_footprint())


def in_llama_cpp(args: argparse.Namespace) -> Runtime:
    import llama_cpp

    packed, settings = Path(args.model).with_name("q4_0.gguf"), llama_cpp.llama_model_quantize_default_params()
    settings.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0
    if llama_cpp.llama_model_quantize(args.model.encode(), bytes(packed), settings):
        raise SystemExit(f"llama.cpp could not quantize {args.model}.")
    threads = {"n_threads": args.threads, "n_threads_batch": args.threads}
    model = llama_cpp.Llama(str(packed), n_ctx=2 * max(args.prefill, args.prompt + args.new), verbose=False, **threads)

    def prefill(ids: list[int]) -> None:
        model.reset()
        model.eval(ids)

    def decode(prompt: list[int], count: int) -> float:
        """The tokens are given, so no time goes into choosing them."""
        prefill(prompt)
        began = perf_counter()
        for token in some_tokens(count):
            model.eval([token])
        return count / (perf_counter() - began)

    return Runtime(decode, prefill, packed.stat().st_size)


def some_tokens(count: int) -> list[int]:
    """Which they are makes no difference to the time. These are in every vocabulary."""
    return [100 + place % 100 for place in range(count)]


def main() -> None:
    runtimes = {"transformers": in_transformers, "llama.cpp": in_llama_cpp}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runtime", choices=runtimes)
    parser.add_argument("model")
    parser.add_argument("--dtype", default="float32", help="for transformers")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--prompt", type=int, default=32, help="tokens before decoding starts")
    parser.add_argument("--new", type=int, default=128, help="tokens to decode")
    parser.add_argument("--prefill", type=int, default=512, help="tokens to read in one pass")
    args = parser.parse_args()
    runtime = runtimes[args.runtime](args)

    def trial() -> tuple[float, float]:
        decoding = runtime.decode(some_tokens(args.prompt), args.new)
        began = perf_counter()
        runtime.prefill(some_tokens(args.prefill))
        return decoding, args.prefill / (perf_counter() - began)

    trial()  # to warm up
    decoding, prefill = map(median, zip(*(trial() for _ in range(TRIALS)), strict=True))
    print(json.dumps({"decode_tokens_per_s": decoding, "prefill_tokens_per_s": prefill, "bytes": runtime.bytes}))


if __name__ == "__main__":
    main()
