"""A request, its validated form, and its fingerprint."""
