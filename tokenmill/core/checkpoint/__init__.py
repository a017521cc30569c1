"""Find, download, convert and open a model's files."""
