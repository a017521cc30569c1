from tokenmill.core.sources import source_hash

__version__ = "0.1.0"


def build_name() -> str:
    """Names the code that this process runs, since two builds may share a version number."""
    return f"{__version__} (build {source_hash(('**/*.py', 'data/*.txt'))[:12]})"
