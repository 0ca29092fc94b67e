"""How a token is chosen: the user's settings, the sampler, logits processors, and the state of a row."""
