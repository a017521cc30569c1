"""Fields that the requests of several routes have."""

from typing import Annotated, Literal

from msgspec import Meta

from tokenmill.server.endpoint import Body

TokenId = Annotated[int, Meta(ge=0, lt=1 << 31)]
Inputs = Annotated[
    str | list[str | TokenId | list[TokenId]],
    Meta(description="A text, texts, token ids, or lists of token ids."),
]
ModelName = Annotated[
    str, Meta(description="A name from /v1/models. Default: the only model that does this.")
]
_TRUNCATE = "Whether to cut a long input, or else refuse it. Default: as served."


class TruncatingBody(Body, kw_only=True):
    """TEI's fields for long inputs."""

    truncate: Annotated[bool, Meta(description=_TRUNCATE)] | None = None
    truncation_direction: Literal["right", "Right", "left", "Left"] | None = None

    def __post_init__(self) -> None:
        if self.truncation_direction in ("left", "Left"):
            raise ValueError("Inputs are only cut at their end, so truncation_direction is right")
