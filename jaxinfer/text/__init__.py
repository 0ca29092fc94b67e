"""Text to token ids and back: the tokenizer, chat templates and the text of a completion. Nothing here reads a file."""
