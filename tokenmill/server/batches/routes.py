"""OpenAI's /v1/files and /v1/batches. Whatever touches the disk runs off the event loop."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from itertools import islice
from typing import IO, Annotated, Any, Generic, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import StreamingResponse

from tokenmill.io.retry import reason_of
from tokenmill.server.batches.files import FILE_IDS, discard
from tokenmill.server.batches.lines import BATCH_ENDPOINTS
from tokenmill.server.batches.objects import Batch, Expiry, FileDeleted, FileObject, now
from tokenmill.server.batches.store import BATCH_IDS, Order, Origin, Store, describe_models
from tokenmill.server.batches.supervisor import Supervisor
from tokenmill.server.batches.upload import MOST_UPLOAD_BYTES, UploadForm, boundary_of, too_large
from tokenmill.server.endpoint import Body, Call, Endpoint
from tokenmill.server.errors import HttpError
from tokenmill.server.models import ServedModels

T = TypeVar("T")
Listed = TypeVar("Listed", FileObject, Batch)

_SILENCE_SECONDS = 60  # after which an upload is given up
_DOWNLOAD_PIECE_BYTES = 256 << 10
Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]],
    Meta(max_length=16),
]


class CreateBatch(Body, kw_only=True):
    input_file_id: str
    endpoint: Annotated[str, Meta(description="The route of every line, as /v1/embeddings.")]
    completion_window: Annotated[str, Meta(max_length=16, description="Not used.")] = "24h"
    metadata: Metadata | None = None
    output_expires_after: Expiry | None = None


class BatchesQuery(Struct):
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=100)] = 20


class FilesQuery(Struct):
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=10_000)] = 10_000
    order: Literal["asc", "desc"] = "desc"
    purpose: str | None = None


class Page(Struct, Generic[Listed], tag_field="object", tag="list"):
    data: list[Listed]
    first_id: str | None
    last_id: str | None
    has_more: bool


class BatchRoutes:
    def __init__(self, models: ServedModels) -> None:
        config = models.config
        self._origin = Origin(config, os.getcwd(), describe_models(models))
        self._supervisor: Supervisor | None = None
        if config.batch_folder:
            store = Store(config.batch_folder, config.batch_quota_gb)
            self._supervisor = Supervisor(store, config)

    @property
    def endpoints(self) -> list[Endpoint]:
        files = "/v1/files"
        file = "/v1/files/{file_id}"
        batches = "/v1/batches"
        batch = "/v1/batches/{batch_id}"
        upload = "Upload JSON lines, as a multipart form of file and purpose=batch (OpenAI)."
        create = "Start a batch of an uploaded file's requests (OpenAI)."
        return [
            Endpoint("POST", files, upload, self._upload, reply=FileObject),
            Endpoint("GET", files, "List files.", self._list_files, reply=Page[FileObject]),
            Endpoint("GET", file, "Describe a file.", self._get_file, reply=FileObject),
            Endpoint("GET", f"{file}/content", "Download a file.", self._download),
            Endpoint("DELETE", file, "Delete a file.", self._delete_file, reply=FileDeleted),
            Endpoint("POST", batches, create, self._create, body=CreateBatch, reply=Batch),
            Endpoint("GET", batches, "List batches.", self._list_batches, reply=Page[Batch]),
            Endpoint("GET", batch, "Describe a batch.", self._get_batch, reply=Batch),
            Endpoint("POST", f"{batch}/cancel", "Cancel a batch.", self._cancel, reply=Batch),
        ]

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """While this lasts, unfinished batches are computed, whichever server accepted them."""
        if self._supervisor:
            self._supervisor.start()
        try:
            yield
        finally:
            if self._supervisor:
                await asyncio.to_thread(self._supervisor.stop)

    @property
    def _store(self) -> Store:
        if self._supervisor is None:
            raise HttpError(404, "This server takes no batches; give it a batch folder.")
        return self._supervisor.store

    def _wake_supervisor(self) -> None:
        if self._supervisor:
            self._supervisor.wake()

    async def _upload(self, call: Call) -> FileObject:
        files = self._store.files
        headers = call.request.headers
        boundary = boundary_of(headers.get("content-type", ""))
        size = int(headers.get("content-length", MOST_UPLOAD_BYTES))
        if size > MOST_UPLOAD_BYTES:
            raise too_large()
        upload = await _on_disk(files.reserve, size)
        try:
            form = UploadForm(boundary, upload)
            await _receive(call.request, form)
            file_id = FILE_IDS.new()
            return await _on_disk(files.add, upload, file_id, form.filename, "batch", form.expiry)
        finally:
            await _on_disk(discard, upload)

    async def _list_files(self, call: Call) -> Page[FileObject]:
        files = self._store.files
        query = _query(call.request, FilesQuery)
        ids = _following(await _on_disk(files.ids), query.after, query.order)
        found = filter(None, map(files.read, ids))
        wanted = (file for file in found if query.purpose in (None, file.purpose))
        return await _on_disk(_page, wanted, query.limit)

    async def _get_file(self, call: Call) -> FileObject:
        return await _on_disk(self._store.files.get, call.request.path_params["file_id"])

    async def _download(self, call: Call) -> StreamingResponse:
        file = await self._get_file(call)
        # It is opened now, so that deleting it cannot cut the reply short.
        content = await _on_disk(self._store.files.open, file.id)
        headers = {"Content-Length": str(file.bytes), "X-Content-Type-Options": "nosniff"}
        return StreamingResponse(_pieces(content), 200, headers, "application/octet-stream")

    async def _delete_file(self, call: Call) -> FileDeleted:
        file_id = call.request.path_params["file_id"]
        await _on_disk(self._store.files.delete, file_id)
        return FileDeleted(file_id)

    async def _create(self, call: Call) -> Batch:
        body: CreateBatch = call.body
        if body.endpoint not in BATCH_ENDPOINTS:
            message = f"A batch's endpoint must be one of {', '.join(BATCH_ENDPOINTS)}."
            raise HttpError(422, message, "endpoint")
        batch = Batch(
            id=BATCH_IDS.new(),
            endpoint=body.endpoint,
            input_file_id=body.input_file_id,
            completion_window=body.completion_window,
            created_at=now(),
            metadata=body.metadata,
        )
        await _on_disk(self._store.create, batch, Order(self._origin, body.output_expires_after))
        self._wake_supervisor()
        return batch

    async def _list_batches(self, call: Call) -> Page[Batch]:
        query = _query(call.request, BatchesQuery)
        ids = _following(await _on_disk(self._store.ids), query.after, "desc")
        found = filter(None, map(self._store.read, ids))
        return await _on_disk(_page, found, query.limit)

    async def _get_batch(self, call: Call) -> Batch:
        return await _on_disk(self._store.get, call.request.path_params["batch_id"])

    async def _cancel(self, call: Call) -> Batch:
        return await _on_disk(self._store.cancel, call.request.path_params["batch_id"])


async def _on_disk(action: Callable[..., T], *arguments: Any) -> T:
    try:
        return await asyncio.to_thread(action, *arguments)
    except OSError as error:
        message = f"The server cannot use its batch folder ({reason_of(error)}); mend that."
        raise HttpError(507, message) from None


async def _receive(request: Request, form: UploadForm) -> None:
    """The next piece is read only when the last is written, so memory does not grow."""
    loop = asyncio.get_running_loop()
    try:
        async with asyncio.timeout(_SILENCE_SECONDS) as timeout:
            async for piece in request.stream():
                await _on_disk(form.write, piece)
                timeout.reschedule(loop.time() + _SILENCE_SECONDS)
    except TimeoutError:
        raise HttpError(408, "The file stopped arriving; send it again.") from None
    form.finish()


def _pieces(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        while piece := file.read(_DOWNLOAD_PIECE_BYTES):
            yield piece


def _query(request: Request, kind: type[T]) -> T:
    try:
        return msgspec.convert(dict(request.query_params), kind, strict=False)
    except msgspec.ValidationError as error:
        raise HttpError(422, f"The query string is wrong: {str(error)[:300]}.") from None


def _following(ids: list[str], after: str | None, order: str) -> list[str]:
    """Of ids that come oldest first, those that follow `after` in the order that is asked for."""
    if order == "asc":
        return [name for name in ids if not after or name > after]
    return [name for name in reversed(ids) if not after or name < after]


def _page(found: Iterator[Listed], limit: int) -> Page[Listed]:
    """Only the records that it needs are read."""
    data = list(islice(found, limit))
    if not data:
        return Page([], None, None, has_more=False)
    return Page(data, data[0].id, data[-1].id, has_more=next(found, None) is not None)
