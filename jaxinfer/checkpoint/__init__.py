"""Reads configs, weights, adapters and tokenizers from a Hub id, a folder or a GGUF file, and saves them."""
