"""GGUF, the format of llama.cpp: one file that holds the config, the tokenizer and the weights."""
