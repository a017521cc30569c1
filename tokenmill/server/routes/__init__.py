"""A module for each kind of route. Each lists its `ENDPOINTS`, which `table.py` collects."""
