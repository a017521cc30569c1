"""What every architecture has: its token table, its limits, and the heads on top of it."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from tokenmill.core.gguf_file import Strings
from tokenmill.core.models.batch import Batch
from tokenmill.core.models.blocks import Layer, activation_named
from tokenmill.core.models.ops import Activations, Ops
from tokenmill.core.models.parts import InputEmbedding, LanguageHead, Matrix, Norm
from tokenmill.core.models.weights import Weights


class Dense(NamedTuple):
    """A small layer on pooled vectors."""

    matrix: Matrix
    activation: str = "identity"
    norm: Norm | None = None

    def __call__(self, ops: Ops[Activations], x: Activations) -> Activations:
        x = ops.linear(x, self.matrix, self.activation)
        return ops.norm(x, self.norm) if self.norm else x


class Transformer(ABC):
    decoder = False
    learned_positions = False  # if so, no sequence can be longer than `context_length`
    classifier_activation = "tanh"
    classifier_pooling = "cls"
    input_embedding: InputEmbedding | None = None
    layers: list[Layer]

    def __init__(self, w: Weights) -> None:
        self.architecture = w.architecture
        self.width = w.width
        self.context_length = w.count("context_length")
        self.depth = w.count("block_count", limit=1024)
        self.causal: bool = w.setting("attention.causal", bool, self.decoder)
        self.tokens = w.table("token_embd")
        self.vocabulary_size = self.tokens.shape[0]
        self.softcap = 0.0
        self.build(w)

        self.output: Matrix | None = None  # the vocabulary matrix, if it predicts next tokens
        if self.decoder and self.causal and not w.file.get("tokenmill.headless", bool):
            name = "output" if w.has("output") else "token_embd"
            self.output = w.linear(name, w.width, self.vocabulary_size, logits=not self.softcap)
        w.ignore("output.")
        self.dense = _dense_layers(w)
        self.classifier = self._classifier(w)
        self.matrices = w.matrices
        w.refuse_unread()

    @abstractmethod
    def build(self, w: Weights) -> None:
        """Read the layers."""

    @abstractmethod
    def forward(self, ops: Ops[Activations], batch: Batch) -> Activations:
        """The last hidden state of the batch's wanted tokens."""

    @property
    def language_head(self) -> LanguageHead:
        assert self.output
        return LanguageHead(self.output, self.softcap)

    @property
    def vector_width(self) -> int:
        return self.dense[-1].matrix.width if self.dense else self.width

    @property
    def products_per_token(self) -> int:
        """Multiplications by weights in the layers, without the vocabulary matrix."""
        count = 0
        for attention, _, block, _ in self.layers:
            used = block.experts[: block.used]
            count += attention.qkv.size + attention.output.size
            count += sum(expert.up.size + expert.down.size for expert in used)
        return count

    def _classifier(self, w: Weights) -> list[Dense]:
        layers = []
        width = w.width
        if w.has("cls"):
            name = w.setting("classifier.activation", str, self.classifier_activation)
            norm = w.layer_norm("cls.norm") if w.has("cls.norm") else None
            layers.append(Dense(w.linear("cls", width, exact=True), activation_named(name), norm))
            width = layers[0].matrix.width
        if w.has("cls.output"):
            layers.append(Dense(w.linear("cls.output", width, exact=True)))
        return layers


def _dense_layers(w: Weights) -> list[Dense]:
    stored = w.file.get("tokenmill.dense_activations", Strings)
    activations = stored.decode() if stored else []
    layers = []
    width = w.width
    for name in ("dense_2", "dense_3"):
        if w.has(name):
            activation = activation_named(activations.pop(0)) if activations else "identity"
            layers.append(Dense(w.linear(name, width, exact=True), activation))
            width = layers[-1].matrix.width
    return layers
