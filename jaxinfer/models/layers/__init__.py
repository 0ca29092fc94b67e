"""The parts of a decoder layer, as mathematics. On a mesh each sees its own device's part of the weights."""
