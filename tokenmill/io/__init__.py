"""Corpus files in and result parts out. Nothing here knows of models or Ray."""
