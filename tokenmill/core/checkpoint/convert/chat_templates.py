"""Find a folder's chat templates, in any of the places where transformers has kept them."""

from pathlib import Path

from tokenmill.core.checkpoint.convert.tokenizer_classes import Options
from tokenmill.core.checkpoint.folder import read_json


def read_chat_templates(folder: Path, options: Options) -> dict[str, str]:
    """By name. Files of templates replace those in tokenizer_config.json."""
    paths = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    default = folder / "chat_template.jinja"
    if default.is_file():
        paths.setdefault("default", default)
    if paths:
        return {name: path.read_text(encoding="utf-8") for name, path in paths.items()}
    stored = options.get("chat_template")
    if not stored:
        stored = read_json(folder / "chat_template.json", {}).get("chat_template")
    if isinstance(stored, list):
        return {named["name"]: named["template"] for named in stored}
    if isinstance(stored, dict):
        return stored
    return {"default": stored} if stored else {}
