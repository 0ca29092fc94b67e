"""Measurements behind `jaxinfer bench`."""
