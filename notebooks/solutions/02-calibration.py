def output_error(E, H):
    # For each row e, |X e|² = eᵀ XᵀX e.
    return ((E @ H) * E).sum()
