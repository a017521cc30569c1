"""A folder can name Python code that replaces transformers'. Only known code is accepted.

That code is never run. What it computes is implemented here, or the model is refused.
"""

import re
from typing import Any

from tokenmill.errors import RequestError

# By model type. A class is named `module.Class`, or `owner/repo--module.Class`.
_KNOWN = {
    "nomic_bert": re.compile(
        r"(nomic-ai/[\w.-]+--)?(configuration|modeling)_hf_nomic_bert\.NomicBert"
        r"(Config|Model|For(PreTraining|SequenceClassification|TokenClassification"
        r"|MultipleChoice|QuestionAnswering))"
    ),
    # transformers took this code in. Phi-4-mini also names a repository that holds its tokenizer.
    "phi3": re.compile(
        r"(microsoft/[\w.-]+--)?(configuration|modeling)_phi3\.Phi3"
        r"(Config|Model|For(CausalLM|SequenceClassification|TokenClassification))|Xenova/gpt-4o"
    ),
}


def refuse_unknown_code(auto_map: Any, model_type: Any, file: str) -> None:
    known = _KNOWN.get(model_type)
    for name in _class_names(auto_map):
        if not (known and known.fullmatch(name)):
            raise RequestError(
                f"The model's {file} names code of its own ({name}, in auto_map), which is never "
                "run; use a version of the model that needs none."
            )


def _class_names(entry: Any) -> list[str]:
    """A tokenizer's entry is a pair of names, of which one may be null."""
    if isinstance(entry, dict):
        entry = list(entry.values())
    if isinstance(entry, list):
        return [name for item in entry for name in _class_names(item)]
    return [str(entry)] if entry else []
