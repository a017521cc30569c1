"""What a server is asked to serve, and its limits. It is plain data, and holds no secret."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

API_KEY_VARIABLE = "TOKENMILL_API_KEY"


@dataclass(frozen=True)
class ServerConfig:
    """The options of `tokenmill serve`, under the same names."""

    models: Sequence[str]  # each a MODEL, or a job's output
    names: Sequence[str] = ()  # one for each model, or none
    options: Mapping[str, Any] = field(default_factory=dict)  # the tasks', as for `tokenmill.load`
    accept_token_ids: bool = False
    max_body_mb: int = 32
    max_inputs: int = 2048
    max_queue: int = 1024  # requests
    max_queue_tokens: int | None = None
    pass_tokens: int | None = None
    batch_folder: str | None = None  # without one, there are no files or batches
    batch_quota_gb: int = 50
    address: str | None = None  # of a Ray cluster that computes batches

    @property
    def max_body_bytes(self) -> int:
        return self.max_body_mb << 20
