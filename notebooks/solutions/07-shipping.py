def pack(codes):
    return codes[:, 0::2] | (codes[:, 1::2] << 4)
