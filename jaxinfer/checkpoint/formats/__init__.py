"""A reader for each way of storing tensors in safetensors files, and the writer of compressed-tensors."""
