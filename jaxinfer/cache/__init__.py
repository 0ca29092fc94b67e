"""The cache as typed groups, with its planner and allocator. It knows nothing of model families."""
