"""The jitted step and loop, which `generate` and the engine share."""
