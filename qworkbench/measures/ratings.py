"""Bradley-Terry ratings: P(A beats B) = 1 / (1 + 10^((R_B − R_A) / 400)), with a tie as half a win.

The likeliest rating of an unbeaten model is infinite. So each has a broad normal prior about the mean, and we give
the most probable ratings, with intervals from the curvature there.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from qworkbench.results.arena import Rating, Ratings, Vote
from qworkbench.results.perplexity import Z_95

CENTRE, PRIOR_SPREAD = 1000.0, 400.0
POINTS = 400 / math.log(10)  # rating points in one unit of log odds
SHARE_OF_A = {"a": 1.0, "b": 0.0, "tie": 0.5, "both bad": 0.5}


def rate(votes: Sequence[Vote], colours: Mapping[str, int]) -> Ratings:
    names = list(dict.fromkeys(name for vote in votes for name in (vote.a, vote.b)))
    if not names:
        return Ratings({}, {}, 0)
    sides = np.array([[(name == vote.a) - (name == vote.b) for name in names] for vote in votes], dtype=float)
    scores, prior = np.array([SHARE_OF_A[vote.choice] for vote in votes]), (POINTS / PRIOR_SPREAD) ** 2

    strengths = np.zeros(len(names))
    for _ in range(200):  # Newton's method, in steps small enough never to overshoot far
        p = 1 / (1 + np.exp(-sides @ strengths))
        curvature = sides.T @ (sides * (p * (1 - p))[:, None]) + prior * np.eye(len(names))
        step = np.linalg.solve(curvature, sides.T @ (scores - p) - prior * strengths)
        strengths += step / max(1, np.abs(step).max())
        if np.abs(step).max() < 1e-9:
            break

    # Votes say nothing of the mean of all ratings, so its doubt is left out.
    centring = np.eye(len(names)) - 1 / len(names)
    reach = Z_95 * POINTS * np.sqrt(np.diag(centring @ np.linalg.inv(curvature) @ centring))
    ratings, entries = CENTRE + POINTS * strengths, {}
    for i in np.argsort(-ratings, kind="stable"):
        own = np.where(sides[:, i] > 0, scores, 1 - scores)[sides[:, i] != 0]
        interval = float(ratings[i] - reach[i]), float(ratings[i] + reach[i])
        rank = 1 + int((ratings - reach > interval[1]).sum())
        entries[names[i]] = Rating(float(ratings[i]), interval, rank, *(int((own == s).sum()) for s in (1, 0.5, 0)))
    return Ratings(entries, {name: colours.get(name, 0) for name in entries}, len(votes))
