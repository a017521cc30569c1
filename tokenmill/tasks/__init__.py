"""Each task, with all that is particular to it."""
