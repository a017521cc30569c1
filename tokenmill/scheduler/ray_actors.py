"""Workers as Ray actors. Import this only inside a `ray_session`."""

import gc
import os
import socket
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa
import ray
from ray._private.state import available_resources_per_node
from ray.util.client import ray as ray_client

from tokenmill.core.backends.cuda.devices import is_gpu_fault, require_gpu
from tokenmill.core.checkpoint.model_file import ModelFile
from tokenmill.errors import RequestError, TokenmillError
from tokenmill.io.location import Location
from tokenmill.io.output.store import Store
from tokenmill.job.job import Job, ModelRef
from tokenmill.scheduler.retries import BugError, perform
from tokenmill.scheduler.roles import Role, Staffing, workers_to_ask_for
from tokenmill.system import cache
from tokenmill.system.code_hash import build_name
from tokenmill.workers.calls import Call
from tokenmill.workers.worker import Worker

_CHUNK_BYTES = 32 << 20
Chunks = dict[str, list[Any]]  # by a model file's path on the driver: references to its bytes


@dataclass(frozen=True)
class Setup:
    job: Job
    store: Store
    role: Role
    staffing: Staffing
    visible: tuple[Location, ...]  # a worker must be able to see these
    version: str = field(default_factory=build_name)


class _MissingModelError(Exception):
    pass


class GpuFaultError(Exception):
    """Raised out of an actor, which is then replaced. A driver need not have CuPy to read it."""


class Host:
    """What Ray runs: it brings a worker up on this node, then passes calls to it."""

    def arrive(self) -> None:
        """Its reply shows that Ray has found room for this worker."""

    def start(self, setup: Setup, chunks: Chunks) -> Any:
        """None when ready, or the path of a model file that must be sent, or an error."""
        threads = setup.staffing.threads or _cpus_for_each_gpu()
        os.environ["RAYON_NUM_THREADS"] = str(threads)
        os.environ["TOKENIZERS_PARALLELISM"] = str(threads > 1).lower()
        pa.set_cpu_count(threads)
        try:
            _check_this_node(setup)
            models = [_on_this_node(model, chunks) for model in setup.job.models]
            self.worker = Worker(setup.job, setup.store, models, threads)
            if setup.role is Role.COMPUTE:
                self.worker.warm_up()
            gc.freeze()  # or each full collection walks all of numba and Ray
        except _MissingModelError as missing:
            return str(missing)
        except TokenmillError as error:
            return error
        except (OSError, MemoryError, ray.exceptions.RayError):
            raise  # another worker may start where this one could not
        except Exception as error:
            _raise_if_gpu_fault(error)
            return BugError.of(error)
        return None

    def call(self, call: Call[Any]) -> Any:
        try:
            return perform(self.worker, call)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # Rust's panics are no Exceptions
            _raise_if_gpu_fault(error)
            return BugError.of(error)


def _raise_if_gpu_fault(error: BaseException) -> None:
    if is_gpu_fault(error):
        raise GpuFaultError(f"a GPU of {socket.gethostname()} faulted: {error}") from None


def _cpus_for_each_gpu() -> int:
    """On this node. The driver cannot tell, since nodes differ and some join later."""
    this_node = ray.get_runtime_context().get_node_id()
    (resources,) = [node["Resources"] for node in ray.nodes() if node["NodeID"] == this_node]
    return max(1, int(resources["CPU"] // resources["GPU"]))


def _check_this_node(setup: Setup) -> None:
    node = f"The node {socket.gethostname()}"
    if setup.version != build_name():
        raise RequestError(
            f"{node} has tokenmill {build_name()}, and the driver has {setup.version}; "
            "install the same one on both."
        )
    for location in setup.visible:
        if not location.exists():
            raise RequestError(
                f"{node} cannot see {location}; put the input and -o on shared storage."
            )
    if setup.staffing.gpus:
        try:
            require_gpu()
        except RequestError as error:
            raise RequestError(f"{node} cannot compute: {error}") from None
    if setup.role is not Role.READ:
        setup.job.check_fit(1)


def _on_this_node(model: ModelRef, chunks: Chunks) -> ModelFile:
    """The driver's file if this node sees the same one, or else a copy in the node's cache."""
    try:
        shared = model.open()
        if shared.sha256 == model.sha256:
            return shared
    except RequestError:
        pass

    def copy(index: int, source: str) -> Path:
        def receive(path: Path) -> None:
            if source not in chunks:
                raise _MissingModelError(source)
            with path.open("wb") as file:
                file.writelines(map(ray.get, chunks[source]))

        return cache.fetch("copy", (model.sha256, index), model.label, receive)

    paths = [copy(index, source) for index, source in enumerate(model.paths)]
    received = ModelFile(paths, model.label)
    if received.sha256 != model.sha256:
        raise RequestError(f"The model {model.label} changed while the job ran.")
    return received


def _put_in_chunks(path: str) -> list[Any]:
    references = []
    with open(path, "rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            references.append(ray.put(chunk))
    return references


_available_resources_task = ray.remote(num_cpus=0)(available_resources_per_node)


def _free_resources() -> list[dict[str, float]]:
    """Of each node. Ray's public total would count CPUs that are too scattered for a worker."""
    if ray_client.is_connected():  # a driver at a ray:// address is outside the cluster
        by_node = ray.get(_available_resources_task.remote())
    else:
        by_node = available_resources_per_node()
    return list(by_node.values())


class RayCluster:
    def __init__(self, setup: Setup) -> None:
        self._setup = ray.put(setup)
        self._staffing = setup.staffing
        self._model_paths = {path for model in setup.job.models for path in model.paths}
        self._chunks: Chunks = {}
        self._arrivals: dict[Any, Future[None]] = {}  # by worker

    @cached_property
    def _actor(self) -> Any:
        as_actor = ray.remote(
            num_cpus=self._staffing.reserved_cpus,
            num_gpus=self._staffing.gpus,
            max_concurrency=self._staffing.calls_at_once,
            max_restarts=0,
            enable_task_events=False,
        )
        return as_actor(Host)

    def has_gpus(self) -> bool:
        return "GPU" in ray.cluster_resources()

    def capacity(self) -> int:
        if self._staffing.workers:
            return self._staffing.workers
        placed = sum(1 for arrival in self._arrivals.values() if arrival.done())
        return workers_to_ask_for(self._staffing, placed, _free_resources())

    def spawn(self) -> tuple[Any, Future[Any]]:
        actor = self._actor.remote()
        self._arrivals[actor] = actor.arrive.remote().future()
        return actor, actor.start.remote(self._setup, self._chunks).future()

    def continue_start(self, worker: Any, reply: Any) -> Future[Any] | None:
        if reply is None:
            return None
        if reply not in self._model_paths:
            raise RequestError(f"A worker asked for {reply}, which is not one of the job's models.")
        if reply not in self._chunks:
            self._chunks[reply] = _put_in_chunks(reply)
        return worker.start.remote(self._setup, self._chunks).future()

    def submit(self, worker: Any, call: Call[Any]) -> Future[Any]:
        return worker.call.remote(call).future()

    def kill(self, worker: Any) -> None:
        self._arrivals.pop(worker, None)
        ray.kill(worker)
