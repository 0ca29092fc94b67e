"""Weights of 8 and 4 bits: how they lie in memory, how they are made, and their products."""
