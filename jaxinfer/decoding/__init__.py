"""The pure steps, sampling, and the loop that joins them."""
