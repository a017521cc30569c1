"""Keep the results of an earlier release, or of a finished single file."""
