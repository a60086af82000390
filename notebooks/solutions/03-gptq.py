def largest_first(W, H, nearest):
    order = H.diagonal().argsort(descending=True)
    # gptq is the lesson's. Its column j is our order[j], whose grid is the one to use.
    rounded = gptq(W[:, order], H[order][:, order], lambda values, j: nearest(values, order[j]))  # noqa: F821
    return rounded[:, order.argsort()]
