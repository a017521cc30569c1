"""Find a job's inputs, and read their rows."""
