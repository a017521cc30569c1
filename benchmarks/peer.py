"""One process of a peer, run by the peers' own Python. `peers.py` starts and times it.

It prepares its model, finds its best batch size on each corpus, and then runs a corpus each time
it is told to: reading Parquet, tokenizing, computing and writing.
"""

import json
import os
import shutil
import sys
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
BATCH_TOKENS = (256, 512, 1024, 2048, 4096)
CONTEXT = 512
# ONNX Runtime fuses the attention of these exports, and not that of a fresh one.
ONNX_EXPORTS = {"sentence-transformers/all-MiniLM-L6-v2": "Xenova/all-MiniLM-L6-v2"}
Forward = Callable[[np.ndarray, np.ndarray], np.ndarray]


def torch_model(name: str, scores: bool, dtype: str = "float32") -> Any:
    """From ids and a mask to mean-pooled vectors, or to the NLL of each window's second half."""
    import torch
    import transformers

    kind = transformers.AutoModelForCausalLM if scores else transformers.AutoModel
    inner = kind.from_pretrained(name, dtype=getattr(torch, dtype))

    class Wrapped(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.inner = inner

        def forward(self, ids: Any, mask: Any) -> Any:
            if scores:
                hidden = self.inner.base_model(ids, use_cache=False)[0][:, CONTEXT // 2 : -1]
                logits = self.inner.lm_head(hidden).float().flatten(0, 1)
                targets = ids[:, CONTEXT // 2 + 1 :].reshape(-1, 1)
                return -logits.log_softmax(-1).gather(1, targets)[:, 0]
            weights = mask[..., None].float()
            return (self.inner(ids, attention_mask=mask)[0] * weights).sum(1) / weights.sum(1)

    return Wrapped().eval()


def example(scores: bool) -> tuple[Any, Any]:
    import torch

    ids = torch.randint(1000, 2000, (1, CONTEXT) if scores else (3, 9))
    mask = torch.ones_like(ids)
    mask[0, -2:] = 0
    return ids, mask


def onnx_file(name: str, folder: Path, quantized: bool) -> Path:
    plain, fused, small = (folder / f"{kind}.onnx" for kind in ("plain", "fused", "int8"))
    if not small.exists():
        import torch
        from huggingface_hub import hf_hub_download
        from onnx import TensorProto
        from onnxruntime import quantization
        from onnxruntime.transformers import optimizer

        if name in ONNX_EXPORTS:
            shutil.copy(hf_hub_download(ONNX_EXPORTS[name], "onnx/model.onnx"), plain)
        else:
            model, axes = torch_model(name, False), {0: "rows", 1: "tokens"}
            model.inner.set_attn_implementation("eager")
            names = ["input_ids", "attention_mask"]
            torch.onnx.export(
                model, example(False), plain, input_names=names, dynamo=False,
                dynamic_axes=dict.fromkeys(names, axes), opset_version=17,
            )  # fmt: skip
        optimizer.optimize_model(str(plain), "bert").save_model_to_file(str(fused))
        quantization.quantize_dynamic(
            fused, small, extra_options={"DefaultTensorType": TensorProto.FLOAT}
        )
    return small if quantized else fused


def openvino_file(name: str, folder: Path, scores: bool, calibration: list[Any] | None) -> Path:
    import openvino

    plain, small = folder / "plain.xml", folder / "int8.xml"
    if not plain.exists():
        shapes = [[1, CONTEXT] if scores else [-1, -1]] * 2
        converted = openvino.convert_model(
            torch_model(name, scores), example_input=example(scores), input=shapes
        )
        openvino.save_model(converted, plain, compress_to_fp16=False)
    if calibration and not small.exists():
        import nncf

        model = openvino.Core().read_model(plain)
        data = nncf.Dataset(calibration, lambda pair: list(pair[: len(model.inputs)]))
        quantized = nncf.quantize(
            model, data, model_type=nncf.ModelType.TRANSFORMER, subset_size=len(calibration)
        )
        openvino.save_model(quantized, small, compress_to_fp16=False)
    return small if calibration else plain


def load(
    peer: str, name: str, folder: Path, scores: bool, threads: int, calibration: list[Any]
) -> Forward:
    engine, precision = peer.rsplit(" ", 1)
    if engine == "ONNX Runtime":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(
            onnx_file(name, folder, precision == "int8"), options
        )
        names = [value.name for value in session.get_inputs()]

        def run(ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
            found = session.run(None, dict(zip(names, (ids, mask, 0 * ids), strict=False)))[0]
            return found if found.ndim == 2 else (np.float32(mask[:, None]) @ found)[:, 0]

        return run
    if engine == "OpenVINO":
        import openvino

        path = openvino_file(name, folder, scores, calibration if precision == "int8" else None)
        settings = {"INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
        compiled = openvino.compile_model(
            path, "CPU", settings | {"INFERENCE_PRECISION_HINT": "bf16"}
        )
        return lambda *inputs: compiled(list(inputs[: len(compiled.inputs)]))[0]
    import torch

    torch.set_num_threads(threads)
    model = torch_model(name, scores, {"f32": "float32", "bf16": "bfloat16"}[precision])
    return torch.inference_mode()(lambda *inputs: model(*map(torch.from_numpy, inputs)).numpy())


def padded(rows: list[list[int]]) -> tuple[np.ndarray, np.ndarray]:
    mask = np.arange(len(rows[0])) < np.array([len(row) for row in rows])[:, None]
    ids = np.zeros(mask.shape, np.int64)
    ids[mask] = np.concatenate(rows)
    return ids, mask.astype(np.int64)


def embed(forward: Forward, rows: list[list[int]], budget: int) -> np.ndarray:
    """Batches of similar length, each of about `budget` tokens."""
    order, vectors, start = sorted(range(len(rows)), key=lambda i: -len(rows[i])), [], 0
    while start < len(order):
        batch = order[start : start + max(1, budget // len(rows[order[start]]))]
        vectors.append(forward(*padded([rows[i] for i in batch])))
        start += len(batch)
    return np.concatenate(vectors)[np.argsort(order)]


def main(peer: str, name: str, folder: str, task: str, threads: str, *corpora: str) -> None:
    import tokenizers

    replies, scores = os.fdopen(os.dup(1), "w"), task == "perplexity"
    os.dup2(2, 1)  # libraries print
    tokenizer = tokenizers.Tokenizer.from_pretrained(name)
    tokenizer.no_padding()
    tokenizer.no_truncation() if scores else tokenizer.enable_truncation(256)

    def tokenize(texts: list[str]) -> list[list[int]]:
        rows = [found.ids for found in tokenizer.encode_batch_fast(texts)]
        return (
            [rows[0][i : i + CONTEXT] for i in range(0, len(rows[0]) - CONTEXT + 1, CONTEXT)]
            if scores
            else rows
        )

    def read(path: str) -> list[str]:
        return pq.read_table(path)["text"].to_pylist()

    if peer == "sentence-transformers default":
        import torch
        from sentence_transformers import SentenceTransformer

        torch.set_num_threads(int(threads))
        model = SentenceTransformer(name, device="cpu")
        model.max_seq_length, budgets = 256, [0]

        def compute(texts: list[str], budget: int, share: slice) -> np.ndarray:
            return model.encode(texts[share])
    else:
        samples = [
            padded([row]) for path in corpora for row in tokenize(read(path))[: 8 if scores else 64]
        ]
        forward = load(peer, name, Path(folder), scores, int(threads), samples)
        budgets = [CONTEXT] if scores else list(BATCH_TOKENS)

        def compute(texts: list[str], budget: int, share: slice) -> np.ndarray:
            if scores:
                return np.array([forward(*padded([row])) for row in tokenize(texts)[share]])
            return embed(forward, tokenize(texts[share]), budget)

    def rate(texts: list[str], budget: int) -> float:
        """On rows of neighbouring lengths, as a large sorted corpus has them."""
        by_length, began = sorted(texts, key=len), time.perf_counter()
        middle = by_length[len(texts) * 2 // 3 :]
        compute(
            texts if scores else middle[: 20_000 // len(middle[0])],
            budget,
            slice(1 if scores else None),
        )
        return 1 / (time.perf_counter() - began)

    best = {}
    for path in corpora:
        rate(read(path), budgets[0])
        best[path] = max(budgets, key=lambda budget: rate(read(path), budget))
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        path, part, parts, output = json.loads(line)
        if not output:  # the time of one query, which `path` is
            seconds = timeit.repeat(partial(compute, [path], 1, slice(None)), repeat=300, number=1)
            print(np.median(seconds), file=replies, flush=True)
            continue
        np.save(output, compute(read(path), best[path], slice(part, None, parts)))
        print("done", file=replies, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
