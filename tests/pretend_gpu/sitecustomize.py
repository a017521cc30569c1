"""With this folder on PYTHONPATH, a command and its Ray workers have pretend GPUs."""

import sys

if "tokenmill" in sys.orig_argv or sys.orig_argv[1].endswith("default_worker.py"):
    import pretend_devices

    pretend_devices.install()
