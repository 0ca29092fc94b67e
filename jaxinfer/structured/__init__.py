"""Turns schemas, patterns and words into constraints on tokens. Its libraries are imported when they are used."""
