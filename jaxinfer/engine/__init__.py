"""The host side: text in, text out, over the same pure steps."""
