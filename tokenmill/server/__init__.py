"""The HTTP service. Only `config.py` may be imported without the extra `tokenmill[serve]`."""
