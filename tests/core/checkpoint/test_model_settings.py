"""Every setting that transformers or sentence-transformers reads is implemented, refused or idle.

`fixtures/library_settings.json` lists them from those libraries' classes.
"""

import inspect
import json
import re

import numpy as np
import pytest
from folders import ABSENT, changed_copy
from support import FIXTURES, INPUTS, TINY, cli, expected

import tokenmill
from tokenmill import RequestError
from tokenmill.core.checkpoint.convert import (
    added_tokens,
    chat_templates,
    config,
    contents,
    pipeline,
    tokenizer,
    tokenizer_classes,
)
from tokenmill.core.checkpoint.model_file import open_model
from tokenmill.core.models import MODEL_TYPES, llama
from tokenmill.options import Options
from tokenmill.reports import describe

LISTED = json.loads((FIXTURES / "library_settings.json").read_text())
NO_DEFAULT = "(none)"
CONFIG, OPTIONS = "config.json", "tokenizer_config.json"
EXTRAS, MODULE = "config_sentence_transformers.json", "sentence_bert_config.json"


def names(by_reason):
    return {name for text in by_reason.values() for name in text.split()}


IDLE_IN_CONFIG = names(
    {
        "for training": """attention_dropout attention_probs_dropout_prob attn_pdrop dropout
            classifier_dropout dropout_rate embd_pdrop embedding_dropout hidden_dropout
            hidden_dropout_prob mlp_dropout qa_dropout resid_pdrop seq_classif_dropout
            initializer_cutoff_factor initializer_factor initializer_range sinusoidal_pos_embds
            problem_type router_aux_loss_coef router_jitter_noise sparse_prediction
            sparse_pred_ignore_index pretraining_tp""",
        "speed, precision, or the form of the output": """_attn_implementation attn_implementation
            experts_implementation chunk_size_feed_forward deterministic_flash_attn dtype
            torch_dtype reorder_and_upcast_attn use_cache output_attentions output_hidden_states
            output_router_logits return_dict""",
        "records": """_commit_hash name_or_path transformers_version label2id cls_token_id
            sep_token_id""",
        "for parts that are not run": """decoder_bias decoder_start_token_id is_encoder_decoder
            num_decoder_layers scale_decoder_outputs summary_activation summary_first_dropout
            summary_last_dropout summary_proj_to_labels summary_type summary_use_proj
            image_token_id mm_tokens_per_image vision_config text_config attention_chunk_size""",
        "the tensors tell": "embedding_size is_gated_act num_labels",
    }
)
# Code that all architectures share reads these, and only these architectures reach that code.
WITH_ROPE = {
    model_type
    for model_type, listed in LISTED["architectures"].items()
    if "rope_parameters" in listed["settings"]
}
ACTED_ON_ONLY_BY = {
    "rope_scaling": WITH_ROPE,
    "rope_theta": WITH_ROPE - {"modernbert"},
    "partial_rotary_factor": {"phi3"},
    "sliding_window": WITH_ROPE - {"nomic_bert", "llama"},
    "is_decoder": {"bert", "roberta", "xlm-roberta", "camembert"},
    "is_causal": set(MODEL_TYPES) - {"mpnet"},
}
IDLE_IN_TOKENIZER = names(
    {
        "the vocabulary, or passed between methods": """vocab merges vocab_file spm_file unk_id
            _spm_precompiled_charsmap _json_padding _json_truncation gguf_file post_processor
            tokenizer tokenizer_file tokenizer_object tokenizer_padding tokenizer_truncation
            model_specific_special_tokens""",
        "for decoding, offsets or padding": """errors trim_offsets padding_side response_schema
            response_template clean_up_tokenization_spaces
            clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output""",
        "records": """_commit_hash backend files_loaded is_local local_files_only name_or_path
            processor_class verbose use_default_system_prompt""",
        "dropped where there is a tokenizer.json": "add_bos_token add_eos_token",
        "tokenizer.json lists those tokens": "extra_ids",
        "message content is always text": "chat_control_tokens sanitize_control_tokens",
        "for word splitters that are refused": "sudachi_kwargs jumanpp_kwargs",
    }
)
IDLE_IN_PIPELINE = names(
    {
        "not from the folder": "model_name_or_path backend init_weight init_bias",
        "speed and precision": "unpad_inputs keep_in_fp32_modules",
        "the tensors tell": "embedding_dimension in_features out_features bias",
        "records": "__version__ sentence_transformers requirements",
        "applied to results, which are written raw": "activation_fn similarity_fn_name",
    }
)


def quoted_in(*modules):
    return set(re.findall(r'"(\w+)"', "".join(map(inspect.getsource, modules))))


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_every_setting_of_an_architecture_is_accounted_for(model_type):
    conversion = MODEL_TYPES[model_type]
    listed = LISTED["architectures"][model_type]
    ours = conversion.defaults | conversion.fixed
    known = {*config.COMMON, *config.COMMON_FIXED, *ours, *conversion.aliases}
    acted_on = {
        key for key in listed["settings"] if model_type in ACTED_ON_ONLY_BY.get(key, [model_type])
    }
    assert acted_on - known - IDLE_IN_CONFIG == set()
    assert listed["aliases"].items() <= conversion.aliases.items()
    defaults = {key: value for key, value in listed["settings"].items() if value != NO_DEFAULT}
    assert {key: ours[key] for key in defaults if key in ours}.items() <= defaults.items()
    assert conversion.tokenizer_class == listed["tokenizer"]


@pytest.mark.parametrize("name", tokenizer_classes.CLASSES)
def test_every_option_of_a_tokenizer_class_is_accounted_for(name):
    ours, listed = tokenizer_classes.CLASSES[name], LISTED["tokenizers"][name]
    idle = IDLE_IN_TOKENIZER | {"additional_special_tokens"}  # which every class reads
    assert ours.defaults == {k: v for k, v in listed["options"].items() if k not in idle}
    assert ours.token_type_ids == listed["token_type_ids"]


def test_every_option_of_all_tokenizers_is_accounted_for():
    known = quoted_in(tokenizer, added_tokens, tokenizer_classes, chat_templates, contents, llama)
    assert set(LISTED["every_tokenizer"]) - known - IDLE_IN_TOKENIZER == set()


def test_every_setting_of_a_pipeline_is_accounted_for():
    listed = {key for keys in LISTED["modules"].values() for key in keys}
    listed.update(LISTED["whole_pipeline"])
    assert listed - quoted_in(pipeline) - IDLE_IN_PIPELINE == set()
    assert list(pipeline.POOLING_FLAGS.items()) == list(LISTED["pooling_flags"].items())
    assert sorted(pipeline.TRANSFORMER_FILES) == LISTED["transformer_files"]


@pytest.mark.parametrize("name", ["bert", "distilbert", "modern-bert", "t5", "gpt2", "qwen2"])
def test_keys_of_other_architectures_change_nothing(tmp_path, name):
    own = LISTED["architectures"][json.loads((TINY / name / CONFIG).read_text())["model_type"]]
    others = {key for listed in LISTED["architectures"].values() for key in listed["settings"]}
    others.update(MODEL_TYPES["nomic_bert"].fixed)
    stray = sorted(others - {*own["settings"], *own["aliases"], *config.COMMON})
    stray = [key for key in stray if key not in ("use_bidirectional_attention", "n_positions")]
    if "rope_parameters" in own["settings"]:
        stray.remove("original_max_position_embeddings")
    random = np.random.default_rng(0)
    values = [True, 3, 0.5, "other", [1], {"a": 1}]
    junk = {key: values[random.integers(len(values))] for key in stray}
    unread = {"output_past": True, "use_mrope": False}
    folder = changed_copy(tmp_path / "m", name, {CONFIG: junk | unread, OPTIONS: unread})
    assert open_model(folder).sha256 == open_model(TINY / name).sha256


def modules(*kinds):
    return [{"path": path, "type": kind} for path, kind in kinds]


OWN_TOKENIZER = {"AutoTokenizer": ["tokenization_qwen.Qwen2Tokenizer", None]}
TRANSFORMER = ("", "sentence_transformers.models.Transformer")
HIDDEN_STATES = {"text": {"method": "forward", "method_output_name": ["hidden_states", -2]}}
REFUSED = [
    ("qwen2", {CONFIG: {"auto_map": {"AutoModel": "modeling_qwen.Qwen2Model"}}}, "modeling_qwen"),
    ("qwen2", {OPTIONS: {"auto_map": OWN_TOKENIZER}}, "tokenization_qwen.*auto_map"),
    ("bert", {CONFIG: {"auto_map": {"AutoModel": "modeling_phi3.Phi3Model"}}}, "auto_map"),
    ("phi3", {CONFIG: {"auto_map": {"AutoModel": "a/b--modeling_phi3.Phi3Model"}}}, "auto_map"),
    ("bert", {"modules.json": modules(("", "custom_st.Transformer"))}, "custom_st.Transformer"),
    ("bert", {"modules.json": modules(TRANSFORMER, ("1_Pooling", "mine.Pooling"))}, "mine.Pool"),
    ("bert", {"modules.json": modules(TRANSFORMER, TRANSFORMER)}, "Transformer module"),
    ("bert", {"modules.json": ["x"]}, "list of modules"),
    ("bert", {"adapter_config.json": {"r": 8}}, "adapter_config"),
    ("qwen3", {CONFIG: {"use_bidirectional_attention": True}}, "use_bidirectional_attention"),
    ("llama", {CONFIG: {"use_bidirectional_attention": True}}, "use_bidirectional_attention"),
    ("llama", {CONFIG: {"per_layer_config": {"0": {"head_dim": 4}}}}, "per_layer_config"),
    ("bert", {CONFIG: {"is_causal": True}}, "is_causal"),
    ("bert", {CONFIG: {"transformers_weights": "ema.safetensors"}}, "transformers_weights"),
    ("qwen3", {CONFIG: {"layer_types": ["chunked_attention"] * 2}}, "layer_types"),
    ("bert", {MODULE: {"processing_kwargs": {"text": {"max_length": 8}}}}, "processing_kwargs"),
    ("bert", {MODULE: {"document_length": 8}}, "document_length"),
    ("bert", {MODULE: {"query_length": 8}}, "query_length"),
    ("bert", {MODULE: {"config_args": {"num_hidden_layers": 1}}}, "num_hidden_layers"),
    ("bert", {MODULE: {"tokenizer_args": {"add_eos_token": True}}}, "add_eos_token"),
    ("bert", {MODULE: {"transformer_task": "fill-mask"}}, "transformer_task"),
    ("bert", {MODULE: {"modality_config": HIDDEN_STATES}}, "modality_config"),
    ("bert", {EXTRAS: {"model_type": "SparseEncoder"}}, "SparseEncoder"),
    ("bert", {"2_Normalize/config.json": {"module_input_name": "token_embeddings"}}, "input_name"),
    ("t5", {"2_Dense/config.json": {"activation_function": "mine.Tanh"}}, "mine.Tanh"),
    ("t5", {"2_Dense/config.json": {"module_output_name": "scores"}}, "module_output_name"),
    ("bert", {OPTIONS: {"truncation_side": "left"}}, "truncation_side"),
    ("bert", {OPTIONS: {"tokenizer_class": "PhobertTokenizer"}}, "PhobertTokenizer.*--tokenizer"),
    ("bert", {OPTIONS: {"tokenizer_class": "XLMRobertaTokenizer"}}, "XLMRoberta.*WordPiece"),
    ("bert", {OPTIONS: {"tokenizer_class": "BertTokenizer", "unk_token": "<?>"}}, "unk_token"),
    ("bert", {OPTIONS: {"tokenizer_class": "BertTokenizer", "strip_accents": 3}}, "inconsistent"),
    ("bert", {EXTRAS: {"default_prompt_name": {"a": 1}}}, "inconsistent"),
    ("bert", {OPTIONS: {"split_special_tokens": True}}, "split_special_tokens"),
    (
        "bert",
        {OPTIONS: {"tokenizer_class": "BertJapaneseTokenizer", "word_tokenizer_type": "sudachi"}},
        "sudachi",
    ),
]


@pytest.mark.parametrize(("name", "changes", "named"), REFUSED)
def test_a_setting_that_is_not_implemented_is_refused_by_name(tmp_path, name, changes, named):
    with pytest.raises(RequestError, match=named):
        tokenmill.embed(["fig"], changed_copy(tmp_path / "m", name, changes), pooling="mean")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({OPTIONS: {"truncation_side": "left"}}, "truncation_side"),
        ({"chat_template.jinja": "{{ messages }}"}, "chat template"),
    ],
)
def test_pairs_that_cannot_be_joined_as_the_model_says_are_refused(tmp_path, changes, named):
    folder = changed_copy(tmp_path / "m", "bert-reranker", changes)
    with pytest.raises(RequestError, match=named):
        tokenmill.load(folder).rerank("a", ["b"])
    (problem,) = describe.inspect(open_model(folder), Options())["problems"]
    assert named in problem


NOMIC_CODE = {
    "AutoConfig": "nomic-ai/nomic-bert-2048--configuration_hf_nomic_bert.NomicBertConfig",
    "AutoModel": "modeling_hf_nomic_bert.NomicBertModel",
    "AutoModelForMaskedLM": "modeling_hf_nomic_bert.NomicBertForPreTraining",
}
PHI_CODE = {
    "AutoConfig": "configuration_phi3.Phi3Config",
    "AutoModelForCausalLM": "microsoft/Phi-3-mini-4k-instruct--modeling_phi3.Phi3ForCausalLM",
    "AutoTokenizer": "Xenova/gpt-4o",
}
ONLY_NOMICS_NAMES = dict.fromkeys(
    ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size"), ABSENT
)
IDLE_MODULE = {"query_length": None, "processing_kwargs": {}, "model_args": {"dtype": "bfloat16"}}


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("nomic-bert", {CONFIG: {"auto_map": NOMIC_CODE}}),
        ("nomic-bert-moe", {CONFIG: {"auto_map": NOMIC_CODE} | ONLY_NOMICS_NAMES}),
        ("phi3", {CONFIG: {"auto_map": PHI_CODE}}),
        ("llama", {CONFIG: {"auto_map": {}, "use_bidirectional_attention": False}}),
        ("bert", {MODULE: IDLE_MODULE, OPTIONS: {"truncation_side": "right"}}),
    ],
)
def test_known_code_and_idle_values_change_nothing(tmp_path, name, changes):
    folder = changed_copy(tmp_path / "m", name, changes)
    assert open_model(folder).sha256 == open_model(TINY / name).sha256


def test_a_refusal_leaves_the_jobs_that_it_does_not_concern(tmp_path):
    left = changed_copy(tmp_path / "left", "llama", {OPTIONS: {"truncation_side": "left"}})
    text = INPUTS["texts"][1]
    assert tokenmill.load(left).perplexity(text) == tokenmill.load(TINY / "llama").perplexity(text)
    assert tokenmill.embed([text], left, pooling="mean", long="error").failed_rows == 0
    changes = {OPTIONS: {"tokenizer_class": "PhobertTokenizer"}}
    unknown = changed_copy(tmp_path / "unknown", "bert", changes)
    model = tokenmill.load(unknown, tokenizer=unknown / "tokenizer.json", precision="exact")
    np.testing.assert_allclose(model.embed(INPUTS["texts"]), expected("bert")["vectors"], atol=2e-5)


@pytest.mark.parametrize(
    "changes",
    [
        {"additional_chat_templates/tool_use.jinja": "tools", "chat_template.jinja": "plain"},
        {
            "chat_template.jinja": None,
            OPTIONS: {
                "chat_template": [
                    {"name": "tool_use", "template": "tools"},
                    {"name": "default", "template": "plain"},
                ]
            },
        },
    ],
)
def test_the_template_for_tools_is_kept(tmp_path, changes):
    metadata = open_model(changed_copy(tmp_path / "m", "llama", changes)).file.metadata
    assert metadata["tokenizer.chat_template"] == "plain"
    assert metadata["tokenizer.chat_template.tool_use"] == "tools"


def test_inspect_names_unknown_code(tmp_path):
    done = cli("inspect", changed_copy(tmp_path / "m", *REFUSED[0][:2]))
    assert done.returncode == 2
    assert "auto_map" in done.stderr
    assert "Traceback" not in done.stderr
