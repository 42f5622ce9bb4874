"""The benchmark on a user's own recordings."""
