"""Stop a job at a chosen step, as Ctrl-C would."""

import itertools

from tokenmill.io.location import Location


def stopped(monkeypatch, job, steps, count):
    """Whether `job` reaches its `count`th call of one of `steps`, at which it is stopped."""
    calls = itertools.count(1)

    def stopping(real):
        def step(*arguments, **options):
            if next(calls) == count:
                raise KeyboardInterrupt
            return real(*arguments, **options)

        return step

    with monkeypatch.context() as patch:
        for owner, name in steps:
            patch.setattr(owner, name, stopping(getattr(owner, name)))
        try:
            job()
        except KeyboardInterrupt:
            return True
    return False


def stop_at(monkeypatch, owner, step, job, passes=0):
    assert stopped(monkeypatch, job, [(owner, step)], passes + 1)


def stopped_at_each_write(monkeypatch, reset, job):
    """Yields once for each of the job's writes, after a run that made only the ones before it."""
    for allowed in itertools.count():
        reset()
        with monkeypatch.context() as patch:
            writes = itertools.count()
            for name in ("committing", "move", "delete"):
                patch.setattr(Location, name, _stopping(name, writes, allowed))
            try:
                job()
                break
            except KeyboardInterrupt:
                pass
        yield
    assert allowed > 5


def _stopping(name, writes, allowed):
    real = getattr(Location, name)

    def stopping(location, *arguments, **options):
        is_idle = name == "delete" and not location.exists()
        is_for_watching = location.base_name.startswith(("_log", "_heartbeat"))
        if not is_idle and not is_for_watching and next(writes) >= allowed:
            raise KeyboardInterrupt
        return real(location, *arguments, **options)

    return stopping
