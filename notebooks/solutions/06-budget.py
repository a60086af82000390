def spend(harms, extra):
    # A bit removes three quarters of what is left, so each goes to the layer that has the most left.
    left, bits = list(harms), [0] * len(harms)
    for _ in range(extra):
        worst = left.index(max(left))
        left[worst] /= 4
        bits[worst] += 1
    return bits
