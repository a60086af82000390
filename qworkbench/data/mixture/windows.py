"""Share a calibration's windows among the kinds of text, and interleave them."""

from collections.abc import Iterator
from dataclasses import dataclass

from qworkbench.data.chats import has_template
from qworkbench.data.mixture.chats import chat_windows, chats_as_text, takes_chats
from qworkbench.data.mixture.installed_code import code_pieces
from qworkbench.data.mixture.packing import scattered, text_windows
from qworkbench.data.mixture.texts import pieces
from qworkbench.models.loaded import LoadedModel

# Of every 32 windows. All are of one length, so these are the shares of the tokens too.
SHARES = {"prose": 14, "code": 7, "languages": 5, "mathematics": 2, "chats": 4}
# There is far more code than anything else, but it fills in only up to this share.
MOST_CODE = 1 / 2
# The tokens that are taken from a piece at a time. Short turns let a few windows show every language.
TURN, LANGUAGE_TURN = 224, 56


@dataclass(frozen=True)
class Mixture:
    """Windows of token ids, and the kind of text in each."""

    windows: list[list[int]]
    kinds: list[str]
    notices: list[str]


def mix(loaded: LoadedModel, samples: int, length: int) -> Mixture:
    """Up to `samples` windows, with no text twice. Any first few of them, or every n-th, are a mixture too."""
    notices, templated = [], takes_chats(loaded)
    if has_template(loaded.tokenizer) and not templated:
        notices.append("The model's template does not take the mixture's chats, so they are used as plain text.")
    if not code_pieces():
        notices.append("The source of the installed packages could not be read, so the mixture has no code.")
    supplies = {
        "prose": text_windows(loaded, pieces("prose"), length, TURN),
        "code": text_windows(loaded, code_pieces(), length, TURN),
        "languages": text_windows(loaded, pieces("languages"), length, LANGUAGE_TURN),
        "mathematics": text_windows(loaded, pieces("mathematics"), length, TURN),
        "chats": chat_windows(loaded, length) if templated else text_windows(loaded, chats_as_text(), length, TURN),
    }
    drawn = _apportion(supplies, samples, length)
    mixed = scattered([(kind, window) for kind, windows in drawn.items() for window in windows])
    # Where one kind has a large share, even strides may meet it three times in the first four.
    first = {kind for kind, _ in mixed[:4]}
    if len(first) < 3 and (new := [place for place, (kind, _) in enumerate(mixed) if kind not in first]):
        mixed[3], mixed[new[0]] = mixed[new[0]], mixed[3]
    return Mixture([window for _, window in mixed], [kind for kind, _ in mixed], notices)


def _apportion(supplies: dict[str, Iterator[list[int]]], samples: int, length: int) -> dict[str, list[list[int]]]:
    """Each window goes to the kind that is furthest behind its share, as seats do by Sainte-Laguë's method."""
    drawn: dict[str, list[list[int]]] = {kind: [] for kind in SHARES}
    left = [kind for kind, share in SHARES.items() if share]
    while (count := sum(map(len, drawn.values()))) < samples:
        room_for_code = len(drawn["code"]) + 1 <= MOST_CODE * (count + 1)
        if not (kinds := [kind for kind in left if kind != "code" or room_for_code]):
            break
        kind = max(kinds, key=lambda kind: SHARES[kind] / (len(drawn[kind]) + 1 / 2))
        window = next(supplies[kind], [])
        # Equal lengths batch best, so a short window is kept only if it is all that there is of its kind.
        if len(window) == length or (window and not drawn[kind]):
            drawn[kind].append(window)
        else:
            left.remove(kind)
    return drawn
