def asymmetric(groups, bits):
    low, high = groups.aminmax(dim=1, keepdim=True)
    step = (high - low) / (2**bits - 1)
    return low + ((groups - low) / step).round() * step
