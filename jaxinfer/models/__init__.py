"""Configs, weights and layers, and the one decoder that runs every family."""
