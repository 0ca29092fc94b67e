"""The entry points. They check a call on the host, and hand it to `decoding` or to the engine."""
