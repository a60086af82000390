def kl(original, variant):
    log_p, log_q = original.log_softmax(-1), variant.log_softmax(-1)
    return (log_p.exp() * (log_p - log_q)).sum(-1).mean()
