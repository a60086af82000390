def smooth(X, W):
    t = (X.abs().amax(0) / W.abs().amax(0)).sqrt()
    return X / t, W * t
