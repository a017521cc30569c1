"""The peers' side of `gpu.py`, which runs this with their own Python. It prints one JSON object."""

import json
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers

SECONDS_OF_LAYERS = 2.0


def write_model(folder: str, config: dict[str, Any], texts: str) -> dict[str, Any]:
    """With random weights, and a vocabulary that is learnt from `texts`, so nothing is fetched."""
    torch.manual_seed(0)
    settings = transformers.AutoConfig.for_model(**config)
    if settings.model_type == "bert":
        transformers.AutoModel.from_config(settings).half().save_pretrained(folder)
        learner = tokenizers.BertWordPieceTokenizer()
        learner.train(texts, settings.vocab_size, show_progress=False)
        transformers.BertTokenizer(vocab=learner.get_vocab()).save_pretrained(folder)
        _write_pipeline(folder)
    else:
        model = transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16)
        model.save_pretrained(folder)
        learner = tokenizers.ByteLevelBPETokenizer()
        learner.train(texts, settings.vocab_size, show_progress=False)
        pipeline = tokenizers.Tokenizer.from_str(learner.to_str())
        transformers.PreTrainedTokenizerFast(tokenizer_object=pipeline).save_pretrained(folder)
    return {}


def _write_pipeline(folder: str) -> None:
    """Mean pooling, which is what sentence-transformers gives a bare encoder."""
    from sentence_transformers import SentenceTransformer

    SentenceTransformer(folder, device="cpu", model_kwargs={"dtype": "auto"}).save(folder)


def embed(folder: str, device: str, corpus: str, output: str, batches: list[int]) -> dict[str, Any]:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(folder, device=device, model_kwargs={"dtype": torch.float16})

    def compute(texts: list[str], batch: int) -> np.ndarray:
        # As a tensor, so that it waits for the GPU once and not after each batch.
        return model.encode(texts, batch_size=batch, convert_to_tensor=True).cpu().numpy()

    return _time_corpus(compute, corpus, output, batches)


def perplexity(
    folder: str, device: str, corpus: str, output: str, batches: list[int]
) -> dict[str, Any]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    model.to(device)

    def compute(texts: list[str], batch: int) -> np.ndarray:
        """Each row's summed NLL. Padding follows a row, so causal attention needs no mask."""
        rows = [torch.tensor(ids) for ids in tokenizer(texts)["input_ids"]]
        order = torch.tensor([len(ids) for ids in rows]).argsort()
        nlls = torch.empty(len(rows), device=device)
        for indices in order.split(batch):
            chosen = [rows[index] for index in indices]
            padded = torch.nn.utils.rnn.pad_sequence(chosen, batch_first=True, padding_value=-100)
            padded = padded.to(device)
            logits = model(padded[:, :-1].clamp(min=0), use_cache=False).logits
            losses = torch.nn.functional.cross_entropy(
                logits.flatten(0, 1), padded[:, 1:].flatten(), reduction="none"
            )
            nlls[indices] = losses.view(len(indices), -1).float().sum(1)
        return nlls.cpu().numpy()

    return _time_corpus(compute, corpus, output, batches)


def layers(folder: str, device: str, length: int, batches: list[int], mode: str) -> dict[str, Any]:
    """From ids to mean-pooled vectors, both on the device."""
    model = transformers.AutoModel.from_pretrained(folder, dtype=torch.float16).to(device)

    @torch.compile(dynamic=False, mode=mode)
    def forward(ids: torch.Tensor) -> torch.Tensor:
        return model(ids).last_hidden_state.mean(1)

    def rate(batch: int) -> float:
        ids = torch.randint(model.config.vocab_size, (batch, length), device=device)
        for _ in range(3):  # it compiles, and may record a graph
            forward(ids).cpu()
        passes = 0
        began = time.perf_counter()
        while time.perf_counter() - began < SECONDS_OF_LAYERS:
            vectors = forward(ids)
            passes += 1
        vectors.cpu()  # waits for all the passes
        return passes * ids.numel() / (time.perf_counter() - began)

    batch, tokens_per_second = _best(rate, batches)
    return {"batch": batch, "tokens_per_second": tokens_per_second}


def _time_corpus(
    compute: Callable[[list[str], int], np.ndarray], corpus: str, output: str, batches: list[int]
) -> dict[str, Any]:
    """From reading to writing, at the batch size that is fastest on the corpus's first rows."""
    sample = _read_lines(corpus)[: 16 * max(batches)]

    def rate(batch: int) -> float:
        compute(sample[:batch], batch)
        began = time.perf_counter()
        compute(sample, batch)
        return len(sample) / (time.perf_counter() - began)

    batch, _ = _best(rate, batches)
    began = time.perf_counter()
    np.save(output, compute(_read_lines(corpus), batch))
    return {"batch": batch, "seconds": time.perf_counter() - began}


def _best(rate: Callable[[int], float], batches: Sequence[int]) -> tuple[int, float]:
    """Of rising batch sizes, as far as they fit."""
    rates = {}
    for batch in batches:
        try:
            rates[batch] = rate(batch)
        except torch.OutOfMemoryError:
            break
    return max(rates.items(), key=lambda item: item[1])


def _read_lines(path: str) -> list[str]:
    return Path(path).read_text("utf-8").splitlines()


if __name__ == "__main__":
    functions = {each.__name__: each for each in (write_model, embed, perplexity, layers)}
    with torch.inference_mode():
        print(json.dumps(functions[sys.argv[1]](**json.loads(sys.argv[2]))))
