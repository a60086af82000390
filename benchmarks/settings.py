"""What the head's width and the group size do to the KL, on windows of WikiText-2's validation split.

    python benchmarks/settings.py head
    python benchmarks/settings.py groups

head: the blocks stay in float, and the head gets 8 or 4 bits, by rounding to nearest and with calibration.
groups: the default recipe with other group sizes, beside what the same bits would be worth as width.
"""

import argparse

from scorer import MODEL, Windows, wikitext_windows

import qworkbench as qw

FIRST_SCORED = 8  # the calibration starts at the first window, so these lie between its windows


def kl_and_bits(study: qw.Study, recipe: qw.Recipe, windows: Windows) -> tuple[float, float]:
    variant = study.quantize(recipe)
    kl = study.perplexity(variant, text=windows)[variant.name].kl
    study.remove(variant)
    return kl, variant.bits_per_weight


def held_out(args: argparse.Namespace, count: int, length: int) -> Windows:
    windows = wikitext_windows(args.model, "validation", args.samples, first=FIRST_SCORED)
    count = min(args.windows or count, len(windows))
    return [window[:length] for window in windows[:: len(windows) // count][:count]]


def head(study: qw.Study, args: argparse.Namespace) -> None:
    windows = held_out(args, 7, 384)
    print("| Blocks in float | KL, rounded to nearest | KL, with calibration |\n|---|--:|--:|")
    _, *others = study.plan().layers  # a recipe may not skip every layer, so the first gets 8 bits
    for bits in (8, 4):
        settings = {"head_bits": bits, "bits": 8, "group_size": 64, "skip": others}
        kls = [kl_and_bits(study, qw.Recipe(method=method, **settings), windows)[0] for method in ("rtn", "corrected")]
        print(f"| `head_bits={bits}` | {kls[0]:.2g} | {kls[1]:.2g} |", flush=True)


def groups(study: qw.Study, args: argparse.Namespace) -> None:
    windows = held_out(args, 32, 512)
    usual_kl, usual_bits = kl_and_bits(study, qw.Recipe(group_size=64), windows)
    print(f"Groups of 64: KL {usual_kl:.4f} at {usual_bits:.2f} bits.\n")
    print("| Group size | Bits per weight | KL | Change | Change from the same bits as width |\n|--:|--:|--:|--:|--:|")
    for size in (192, 32):
        kl, bits = kl_and_bits(study, qw.Recipe(group_size=size), windows)
        as_width = 4 ** (usual_bits - bits)  # each bit quarters the KL
        print(f"| {size} | {bits:.2f} | {kl:.4f} | {kl / usual_kl - 1:+.0%} | {as_width - 1:+.0%} |", flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (head, groups)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--samples", type=int, default=32, help="calibration windows of 512 tokens")
    parser.add_argument("--windows", type=int, help="to score, up to --samples: 7 for head, and 32 for groups")
    args = parser.parse_args()
    study = qw.Study(args.model)
    study.calibrate(wikitext_windows(args.model, "validation", args.samples))
    parts[args.part](study, args)


if __name__ == "__main__":
    main()
