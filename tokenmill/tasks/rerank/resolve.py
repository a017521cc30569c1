"""Settle how a reranker is given a pair, and where its score is read."""

from dataclasses import replace

import numpy as np

from tokenmill.core.gguf_file import Strings
from tokenmill.core.models import qwen3_reranker
from tokenmill.core.text.pairs import template_parts
from tokenmill.core.text.special import Special
from tokenmill.core.text.tokenizer import Tokenizer
from tokenmill.errors import RequestError, RowError
from tokenmill.tasks.rerank import RerankOptions
from tokenmill.tasks.rerank.settings import RankSettings
from tokenmill.tasks.resolve import FROM_FILE, Resolved, Resolver, gives_ids, stored_pooling

_SHORTEST_PAIR = 6  # tokens, with the special ones


class RankResolver(Resolver):
    options: RerankOptions

    def resolve(self) -> Resolved:
        if self.options.input_type not in (None, "text"):
            raise RequestError("rerank reads two columns of text.")
        text = self.text()
        self.refuse_unused_text_options()
        if gives_ids(self.options):
            raise RequestError("rerank reads two columns of text, with a vocabulary.")
        model = self.model.transformer
        tokenizer = Tokenizer(self.model, text)
        style: str | None = self.pick("rerank_style")
        template = self.file.get("tokenizer.chat_template.rerank", str)
        answers = None
        if style:
            answers = self._qwen3_answers(tokenizer)
            template = qwen3_reranker.TEMPLATE
        elif model.decoder and not (template and model.classifier):
            raise self._unknown_reranker()
        if answers is None:
            self._check_head()
        if template:
            settings = self._template_ranking(template)
        else:
            settings = self._pair_ranking(text.special)
        settings = replace(settings, style=style, answers=answers)
        _check_room(settings, tokenizer)
        return Resolved(text, settings, self.origins)

    def _unknown_reranker(self) -> RequestError:
        """A decoder's files may say how it scores, but only Qwen3-Reranker's way is implemented."""
        model = self.model.transformer
        if self.file.get("tokenmill.score_tokens", np.ndarray) is not None:
            cause = "scores by a LogitScore module and its own template, which is not implemented"
        elif model.classifier:
            cause = "has no rerank template for its classifier head, so its input is unknown"
        else:
            cause = "has no classifier head, so it cannot rerank"
        mend = "use a reranker's hub id or folder"
        if model.architecture == "qwen3":
            mend = "if it is a copy or a fine-tune of Qwen3-Reranker, pass --rerank-style qwen3"
        return RequestError(f"{self.model.label} {cause}; {mend}.")

    def _qwen3_answers(self, tokenizer: Tokenizer) -> tuple[int, int] | None:
        """The tokens for yes and no, unless the model has a head that scores in their place."""
        model = self.model.transformer

        def refusal(cause: str) -> RequestError:
            return RequestError(
                f"--rerank-style qwen3 does not apply to {self.model.label}, which {cause}; "
                "leave it out."
            )

        if model.architecture != "qwen3":
            raise refusal(f"has the architecture {model.architecture}")
        if stored_pooling(self.model) not in (None, "rank"):
            raise refusal("is an embedding model")
        splitter = tokenizer.splitter
        yes, no = map(splitter.token_of, qwen3_reranker.ANSWERS)
        has_turns = all(token in splitter.controls for token in qwen3_reranker.TURN_TOKENS)
        if yes is None or no is None or max(yes, no) >= model.vocabulary_size or not has_turns:
            raise refusal("lacks that model's tokens")
        scored = self.file.get("tokenmill.score_tokens", np.ndarray)
        if scored is not None and scored.tolist() != [yes, no]:
            raise refusal("scores another true_token_id or false_token_id than yes and no")
        if model.classifier:
            return None
        if model.output is None:
            raise refusal("has no language-model head")
        return yes, no

    def _check_head(self) -> None:
        model = self.model.transformer
        label = self.model.label
        if not model.classifier:
            raise RequestError(
                f"{label} has no classifier head, so it cannot rerank; use a reranker's hub "
                "id or folder."
            )
        if not model.decoder and len(model.classifier) < 2:
            raise RequestError(
                f"{label} lacks its pooler, which llama.cpp's converter drops; give the model's "
                "hub id or folder instead."
            )
        stored = self.file.get(f"{model.architecture}.classifier.output_labels", Strings)
        outputs = model.classifier[-1].matrix.width
        says_yes_or_no = outputs == 2 and stored and stored.decode() == ["yes", "no"]
        if outputs != 1 and not says_yes_or_no:
            raise RequestError(f"{label} has {outputs} outputs, and a reranker has one score.")

    def _rank_prompt(self) -> str | None:
        name = self.file.get("tokenmill.default_prompt_name", str)
        default: str | None = self.model.prompts.get(name) or None
        if "tokenmill.pooling" in self.file.metadata:  # then its prompts are for embedding
            default = None
        return self.pick("prompt", (default, f"the model's {name} prompt"))

    def _takes_no_instruction(self) -> RequestError:
        return RequestError(f"{self.model.label} takes no instruction; leave out --prompt.")

    def _template_ranking(self, template: str) -> RankSettings:
        options = self.options
        if options.add_eos or options.pooling not in (None, "last"):
            idle = "--add-eos" if options.add_eos else "--pooling"
            raise RequestError(
                f"{self.model.label} scores the last token of its template; leave out {idle}."
            )
        before_document, found, _ = template.partition("{document}")
        if not found or before_document.count("{query}") != 1:
            raise RequestError(
                f"The rerank template of {self.model.label} is not implemented: it needs one "
                "{query} before its {document}."
            )
        prompt = self._rank_prompt()
        if prompt is not None and not qwen3_reranker.split_at_instruction(before_document):
            raise self._takes_no_instruction()
        limit = self.max_tokens()
        if options.rerank_style and not options.max_tokens and limit > qwen3_reranker.MAX_TOKENS:
            limit = self.pick("max_tokens", (qwen3_reranker.MAX_TOKENS, "--rerank-style"))
        pooling = self.pick("pooling", ("last", FROM_FILE))
        return RankSettings(pooling, limit, template, prompt)

    def _pair_ranking(self, special: Special) -> RankSettings:
        label = self.model.label
        self.refuse_unseen_files()
        self.refuse_left_truncation("use another reranker")
        how = self.stored("unimplemented_pairs", str)
        if how:
            raise RequestError(
                f"{label} joins a query and a document {how}, which is not implemented."
            )
        pooling = self.pick(
            "pooling", (self.model.transformer.classifier_pooling or None, FROM_FILE)
        )
        if pooling not in ("cls", "mean", "last"):
            raise RequestError(
                f"{label} does not say what its head reads; pass --pooling cls or mean."
            )
        self.check_pooled_token(pooling, special)
        if self.options.prompt is not None and not any(self.model.prompts.values()):
            raise self._takes_no_instruction()
        return RankSettings(pooling, self.max_tokens(), None, self._rank_prompt())


def _check_room(settings: RankSettings, tokenizer: Tokenizer) -> None:
    try:
        fixed_texts = [tokenizer.marked("", settings.prompt or "")]
    except RowError as error:
        raise RequestError(f"The prompt cannot be used: {error}.") from None
    if settings.template:
        fixed_texts = list(template_parts(tokenizer, settings.template, settings.prompt))
    taken = sum(len(tokenizer.splitter.split([text]).values) for text in fixed_texts)
    if settings.max_tokens < taken + _SHORTEST_PAIR:
        raise RequestError(
            f"--max-tokens {settings.max_tokens} leaves no room for a query and a document."
        )
