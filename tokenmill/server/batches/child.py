"""The process that a server starts for a batch. It yields to queries, and ends with its server."""

import os
import sys
import threading


def _exit_with_server() -> None:
    os.read(sys.stdin.fileno(), 1)  # the server writes nothing, so this returns when it has gone
    os._exit(1)


def _yield_to_queries() -> None:
    """Threads that start later inherit this."""
    if sys.platform == "linux":
        # Unlike a nice one, such a thread loses its core the moment that another wakes.
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    else:
        os.nice(19)


def main(action: str, batch_id: str, folder: str, quota_gb: str, address: str) -> None:
    threading.Thread(target=_exit_with_server, daemon=True).start()
    _yield_to_queries()
    # Importing takes a second of a core, so it comes after those two.
    from tokenmill.server.batches.runner import Runner
    from tokenmill.server.batches.store import Store
    from tokenmill.server.errors import describe_failure

    try:
        runner = Runner(Store(folder, int(quota_gb)), batch_id)
        if action == "compute":
            runner.compute(address or None)
        else:
            runner.give_up()
    except Exception as error:
        sys.exit(f"The process of {batch_id} failed: {describe_failure(error)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
