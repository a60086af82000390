from itertools import product

from hypothesis import given
from hypothesis import strategies as st

from qworkbench.planning.knapsack import Option, best, best_in_time, greedy


def totals(items, chosen):
    return tuple(map(sum, zip(*(options[index] for options, index in zip(items, chosen, strict=True)), strict=True)))


def layers(random, count):
    """As layers are: each bit costs the same, and leaves about a quarter of the loss."""
    weights = [10 ** random.uniform(-1, 1) for _ in range(count)]
    return [[Option(10 * bits, each * 4.0**-bits) for bits in (2, 3, 4, 5)] for each in weights]


@given(st.randoms(use_true_random=False), st.integers(100, 260))
def test_items_of_one_size_get_the_best_of_all_choices(random, budget):
    items = layers(random, 5)
    every = (totals(items, chosen) for chosen in product(range(4), repeat=5))
    cost, loss = totals(items, greedy(items, budget))
    assert cost <= budget and loss <= 1.000001 * min(loss for cost, loss in every if cost <= budget)


def test_an_option_that_costs_more_and_loses_more_is_never_taken():
    assert best([[Option(3, 5), Option(1, 9), Option(2, 4)]], 100) == [2]


def test_a_large_item_that_just_misses_its_turn_is_given_it():
    items = [[Option(0, 100), Option(100, 0)], *[[Option(0, 2), Option(1, 0)]] * 3]
    assert greedy(items, 102) == [0, 1, 1, 1]
    assert totals(items, best(items, 102)) == (102, 2)


def test_a_time_limit_is_kept_at_the_least_loss_and_one_that_cannot_be_is_neared():
    items = [[Option(5, each), Option(5, 2 * each), Option(9, each / 4)] for each in range(1, 11)]
    times = [[3, 1, 4]] * 10
    assert best_in_time(items, 50, times, 30) == [0] * 10
    assert best_in_time(items, 50, times, 18) == [1] * 6 + [0] * 4  # the touchiest get the slow and better one
    assert best_in_time(items, 50, times, 2) == [1] * 10
