"""The names of the files in a checkpoint's folder, as transformers and PEFT write them."""

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
GENERATION_CONFIG = "generation_config.json"
SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "added_tokens.json",
)
VOCABULARY_FILES = ("vocab.json", "merges.txt")  # read only where there is no tokenizer.json
TEMPLATES_FOLDER = "additional_chat_templates"
