"""Start `template_process.py` for one chat template, and talk to it."""

import json
import subprocess
import sys
import weakref
from pathlib import Path
from typing import Any


class Sandbox:
    def __init__(self, template: str) -> None:
        script = Path(__file__).with_name("template_process.py")
        self._process = subprocess.Popen(
            [sys.executable, "-P", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        weakref.finalize(self, _end, self._process)
        print(json.dumps(template), file=self._process.stdin)

    def render(self, variables: dict[str, Any]) -> dict[str, str] | None:
        """The process's reply, or None if it has ended, as it does when it runs out of time."""
        assert self._process.stdout
        try:
            print(json.dumps(variables, default=str), file=self._process.stdin, flush=True)
            return dict(json.loads(self._process.stdout.readline()))
        except (BrokenPipeError, ValueError):
            return None


def _end(process: "subprocess.Popen[str]") -> None:
    process.kill()
    process.communicate()
