"""Continuous batching: a scheduler on the host, a runner for the device, and the thread that owns both."""
