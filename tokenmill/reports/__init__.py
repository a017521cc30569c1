"""Results as people read them: in a terminal, as tables, and as HTML."""
