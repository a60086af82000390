"""Give each item one of its options, for the least loss within a budget: the multiple-choice knapsack problem.

Start from every item's cheapest option. Then keep making the change that removes the most loss for each unit that it
costs, until no more fit. That is exact but for the last few changes, which matter little while items are small.
"""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

BISECTIONS = 9


class Option(NamedTuple):
    cost: int
    loss: float


Items = Sequence[Sequence[Option]]
Change = tuple[float, int, int]  # the change of loss for each unit of cost; the item; its new option


def greedy(items: Items, budget: float) -> list[int]:
    """Each item's option, by its place. The cheapest ones have to fit."""
    return _climb(items, [options.index(min(options)) for options in items], budget)[0]


def best(items: Items, budget: float) -> list[int]:
    """One large item, such as the embeddings, may miss its turn by a little. So try that change first, too."""
    start = [options.index(min(options)) for options in items]
    plain, missed = _climb(items, start, budget)
    tried = [plain]
    for _, item, option in missed:
        forced = [*start[:item], option, *start[item + 1 :]]
        if _total(items, forced).cost <= budget:
            tried.append(_climb(items, forced, budget)[0])
    return min(tried, key=lambda chosen: _total(items, chosen).loss)


def best_in_time(items: Items, budget: float, times: Sequence[Sequence[float]], limit: float) -> list[int]:
    """With a second limit, on the sum of the options' `times`. If that cannot be kept, it comes as near as it can.

    Time gets a price in units of loss, a Lagrange multiplier, and bisection finds the lowest that is enough.
    """

    def time_of(chosen: Sequence[int]) -> float:
        return sum(own[index] for own, index in zip(times, chosen, strict=True))

    def at(price: float) -> list[int]:
        pairs = (zip(options, own, strict=True) for options, own in zip(items, times, strict=True))
        return best([[Option(cost, loss + price * time) for (cost, loss), time in each] for each in pairs], budget)

    if time_of(chosen := at(0)) <= limit:
        return chosen
    usual = _total(items, chosen).loss / time_of(chosen)
    low, high, chosen = usual / 256, usual * 256, at(usual * 256)
    for _ in range(BISECTIONS):
        tried = at(middle := (low * high) ** 0.5)
        low, high, chosen = (low, middle, tried) if time_of(tried) <= limit else (middle, high, chosen)

    # A price can leave some of the budget unspent. Spend it on the changes for which there is still time.
    for _ in range(len(items)):
        cost, time = budget - _total(items, chosen).cost, max(0, limit - time_of(chosen))
        changes = [
            (other.loss - options[now].loss, item, index)
            for item, (options, own, now) in enumerate(zip(items, times, chosen, strict=True))
            for index, other in enumerate(options)
            if other.loss < options[now].loss
            and other.cost - options[now].cost <= cost
            and own[index] - own[now] <= time
        ]
        if not changes:
            break
        _, item, chosen[item] = min(changes)
    return chosen


def _climb(items: Items, start: list[int], budget: float) -> tuple[list[int], list[Change]]:
    """Also the first two changes that did not fit."""
    chosen, left, missed = list(start), budget - _total(items, start).cost, list[Change]()

    def offer(item: int, most: float) -> None:
        now = items[item][chosen[item]]
        changes = [
            ((other.loss - now.loss) / (other.cost - now.cost), item, index)
            for index, other in enumerate(items[item])
            if 0 < other.cost - now.cost <= most and other.loss <= now.loss
        ]
        if changes:
            heapq.heappush(offers, min(changes))

    offers: list[Change] = []
    for item in range(len(items)):
        offer(item, budget)
    while offers:
        _, item, option = change = heapq.heappop(offers)
        price = items[item][option].cost - items[item][chosen[item]].cost
        if price <= left:
            chosen[item], left = option, left - price
            offer(item, budget)
        else:
            missed.append(change)
            offer(item, left)
    return chosen, missed[:2]


def _total(items: Items, chosen: Sequence[int]) -> Option:
    picked = [options[index] for options, index in zip(items, chosen, strict=True)]
    return Option(sum(option.cost for option in picked), sum(option.loss for option in picked))
