"""Meshes, the rules that split arrays over them, DCP attention, and EP dispatch and combine."""
