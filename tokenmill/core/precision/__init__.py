"""Choose a job's number formats by measuring their error."""
