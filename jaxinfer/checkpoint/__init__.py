"""From a Hub id or a folder to a config, weights and a tokenizer."""
