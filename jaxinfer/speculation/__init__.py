"""Drafters, which guess the next few tokens, and the acceptance of their guesses."""
