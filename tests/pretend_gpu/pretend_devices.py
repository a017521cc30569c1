"""A process has a pretend GPU for each name in CUDA_VISIBLE_DEVICES."""

import operator
import os

from tokenmill.core.backends import BACKENDS
from tokenmill.core.backends.cuda import devices


def visible_gpus():
    names = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return [devices.Gpu("Pretend H100", 90) for name in names if name]


def install(set_attribute=setattr, set_item=operator.setitem):
    set_attribute(devices, "_require_package", lambda *_: None)
    set_attribute(devices, "_visible_gpus", visible_gpus)
    set_item(BACKENDS, "cuda", "pretend_backend:PretendGpu")
