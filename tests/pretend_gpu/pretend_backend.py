"""The CPU's back end in a GPU's place. It records its uses in the folder PRETEND_GPU_LOG."""

import json
import os
import uuid
from pathlib import Path

from tokenmill.core.backends.base import CheapFormats
from tokenmill.core.backends.cpu.backend import CpuBackend
from tokenmill.core.backends.cuda.devices import require_gpu

ILLEGAL_ADDRESS = 700
MORE_ROWS_THAN_A_CHECK = 70


def record(event, **facts):
    require_gpu()
    facts |= {"event": event, "pid": os.getpid(), "gpu": os.environ["CUDA_VISIBLE_DEVICES"]}
    Path(os.environ["PRETEND_GPU_LOG"], f"{uuid.uuid4()}.json").write_text(json.dumps(facts))


class PretendGpu(CpuBackend):
    has_faulted = False

    def __init__(self, models, arithmetic, threads):
        record("open", threads=threads, precision=arithmetic[0].precision)
        super().__init__(models, arithmetic, threads)

    @staticmethod
    def cheap_formats(model):
        record("choose")
        return CheapFormats(eight_bits=True)

    def _map(self, sequences, work, bits):
        """A file named `fault` makes one process fault in a shard, and in every call after it."""
        if len(sequences) >= MORE_ROWS_THAN_A_CHECK:
            try:
                Path(os.environ["PRETEND_GPU_LOG"], "fault").unlink()
            except FileNotFoundError:
                pass
            else:
                record("fault")
                self.has_faulted = True
        if self.has_faulted:
            import cupy

            raise cupy.cuda.runtime.CUDARuntimeError(ILLEGAL_ADDRESS)
        return super()._map(sequences, work, bits)
