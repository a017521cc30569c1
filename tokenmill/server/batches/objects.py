"""The objects of OpenAI's Files and Batch APIs. They are stored as they are sent."""

import time
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

Status = Literal[
    "validating", "in_progress", "finalizing", "completed", "failed", "cancelling", "cancelled"
]
Purpose = Literal["batch", "batch_output"]
ENDED = ("completed", "failed", "cancelled")


def now() -> int:
    return int(time.time())


class Expiry(Struct):
    anchor: Literal["created_at"]
    seconds: Annotated[int, Meta(ge=1, le=1 << 31)]


class FileObject(Struct, kw_only=True, tag_field="object", tag="file"):
    id: str
    bytes: int
    created_at: int
    expires_at: int | None
    filename: str  # only shown; it never names anything on the server
    purpose: Purpose
    status: Literal["processed"] = "processed"

    @property
    def has_expired(self) -> bool:
        return self.expires_at is not None and self.expires_at <= now()


class FileDeleted(Struct, tag_field="object", tag="file"):
    id: str
    deleted: bool = True


class BatchError(Struct):
    code: str
    message: str
    param: str | None = None
    line: int | None = None


class BatchErrors(Struct, tag_field="object", tag="list"):
    data: list[BatchError]


class RequestCounts(Struct):
    total: int = 0
    completed: int = 0
    failed: int = 0


class BatchUsage(Struct, kw_only=True):
    input_tokens: int
    input_tokens_details: dict[str, int] = field(default_factory=lambda: {"cached_tokens": 0})
    output_tokens: int = 0
    output_tokens_details: dict[str, int] = field(default_factory=lambda: {"reasoning_tokens": 0})
    total_tokens: int


class Batch(Struct, kw_only=True, tag_field="object", tag="batch"):
    id: str
    endpoint: str
    input_file_id: str
    completion_window: str
    status: Status = "validating"
    errors: BatchErrors | None = None
    output_file_id: str | None = None
    error_file_id: str | None = None
    created_at: int
    in_progress_at: int | None = None
    finalizing_at: int | None = None
    completed_at: int | None = None
    failed_at: int | None = None
    cancelling_at: int | None = None
    cancelled_at: int | None = None
    # A batch takes as long as it needs.
    expires_at: None = None
    expired_at: None = None
    request_counts: RequestCounts = field(default_factory=RequestCounts)
    usage: BatchUsage | None = None
    metadata: dict[str, str] | None = None

    def move_to(self, status: Status) -> None:
        """Each status has a field for the time at which it began."""
        self.status = status
        setattr(self, f"{status}_at", now())

    def fail(self, errors: list[BatchError]) -> None:
        self.errors = BatchErrors(errors)
        self.move_to("failed")
