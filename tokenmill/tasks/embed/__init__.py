"""The embed task."""
