"""What rounding activations and the KV cache costs, with and without the methods that are made for it.

python benchmarks/activations.py
"""

import qworkbench as qw

RECIPES = {
    "W8A8 rtn": qw.Recipe(method="rtn", bits=8, activations="int8"),
    "W8A8 smoothquant": qw.Recipe(method="smoothquant", bits=8, activations="int8"),
    "W4A4 rtn": qw.Recipe(method="rtn", activations="int4"),
    "W4A4 quarot": qw.Recipe(method="quarot", activations="int4", online_rotations=True),
    "W8 KV4 rtn": qw.Recipe(method="rtn", bits=8, kv_cache="int4"),
    "W8 KV4 quarot": qw.Recipe(method="quarot", bits=8, kv_cache="int4", online_rotations=True),
}


def main() -> None:
    study = qw.Study("HuggingFaceTB/SmolLM2-135M-Instruct")
    study.calibrate("wikitext2", samples=8)
    for name, recipe in RECIPES.items():
        study.quantize(recipe, name=name)
    print(study.perplexity(text="wikitext2", seq_len=512, windows=8))


if __name__ == "__main__":
    main()
