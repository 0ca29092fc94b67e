"""A reader for each way of storing tensors."""
