"""The architectures. A model is read from a file's header, and runs on any back end."""

from tokenmill.core.gguf_file import GGUFFile
from tokenmill.core.models import bert, gemma3, gpt2, gpt_oss, llama, modern_bert, nomic_bert, t5
from tokenmill.core.models.transformer import Transformer
from tokenmill.core.models.weights import Weights
from tokenmill.errors import RequestError

ARCHITECTURES: dict[str, type[Transformer]] = {
    "bert": bert.Bert,
    "mpnet": bert.Bert,
    "nomic-bert": nomic_bert.NomicBert,
    "nomic-bert-moe": nomic_bert.NomicBertMoe,
    "modern-bert": modern_bert.ModernBert,
    "t5": t5.T5Encoder,
    "t5encoder": t5.T5Encoder,
    "gemma-embedding": gemma3.GemmaEmbedding,
    "gpt2": gpt2.Gpt2,
    "llama": llama.Llama,
    "qwen2": llama.Qwen2,
    "qwen3": llama.Qwen3,
    "phi3": llama.Phi3,
    "gemma3": gemma3.Gemma3,
    "gpt-oss": gpt_oss.GptOss,
}


def read_transformer(file: GGUFFile) -> Transformer:
    name = file.get("general.architecture", str, "(none)")
    if name not in ARCHITECTURES:
        raise RequestError(
            f"The architecture {name} is not supported; use one of {', '.join(ARCHITECTURES)}."
        )
    return ARCHITECTURES[name](Weights(file, name))
