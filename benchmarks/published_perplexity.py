"""Score GPT-2 on the whole WikiText-2 test set, and compare with the figure that others have published.

python benchmarks/published_perplexity.py
"""

import sys

import qworkbench as qw

PUBLISHED, TOLERANCE = 29.94, 0.05


def main() -> None:
    scores = qw.Study("openai-community/gpt2").perplexity(
        text="wikitext2", seq_len=1024, stride=1024, protocol="papers"
    )
    print(scores, f"Published: {PUBLISHED}", sep="\n")
    if abs(scores["original"].perplexity - PUBLISHED) > TOLERANCE:
        sys.exit(f"That is further off than {TOLERANCE}.")


if __name__ == "__main__":
    main()
