"""A dry run: sample the corpus, compute a little of it, and scale up."""
