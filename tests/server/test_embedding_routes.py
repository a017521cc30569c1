"""Embeddings and reranking over HTTP, against jobs and sentence-transformers, with real clients."""

from concurrent.futures import ThreadPoolExecutor

import cohere
import numpy as np
import openai
import pytest
from huggingface_hub import InferenceClient
from langchain_openai import OpenAIEmbeddings
from serving import serving
from support import BERT, INPUTS, LLAMA, SAMPLE, TINY, expected, texts, vectors

import tokenmill
from tokenmill import RequestError
from tokenmill.server.config import ServerConfig
from tokenmill.server.models import ServedModels

RERANKER = TINY / "bert-reranker"
LONG = " ".join(SAMPLE[:30])


@pytest.fixture(scope="module")
def server():
    with serving(BERT, RERANKER, options={"precision": "exact"}, pass_tokens=200) as client:
        yield client


def embed(client, inputs, **fields):
    reply = client.post("/embed", json={"inputs": inputs, **fields})
    assert reply.status_code == 200, reply.text
    return np.array(reply.json(), np.float32)


def job(rows, **options):
    return vectors(tokenmill.embed({"text": rows}, BERT, precision="exact", **options).table)


@pytest.mark.parametrize("encoding", [openai.omit, "float"])
def test_openais_client_gets_what_sentence_transformers_gives(server, encoding):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    for model, key in (("bert", "vectors"), ("bert:query", "query_vectors")):
        reply = client.embeddings.create(
            model=model, input=INPUTS["texts"], encoding_format=encoding
        )
        found = [item.embedding for item in reply.data]
        np.testing.assert_allclose(found, expected("bert")[key], atol=1e-5)
        assert [item.index for item in reply.data] == [0, 1, 2, 3, 4]
    usage = client.embeddings.create(model="bert", input="fig tree").usage
    assert usage.prompt_tokens == len(tokenmill.load(BERT).tokenize("fig tree"))
    assert [model.id for model in client.models.list()] == ["bert", "bert:query", "bert-reranker"]
    assert client.models.retrieve("bert:query").id == "bert:query"
    with pytest.raises(openai.NotFoundError, match="use bert") as refusal:
        client.embeddings.create(model="text-embedding-3-small", input="fig")
    assert refusal.value.code == "model_not_found"


def test_the_hubs_client_of_tei_gets_a_jobs_vector(server):
    found = InferenceClient(server.url, token="none").feature_extraction("fig", truncate=True)
    np.testing.assert_array_equal(found, job(["fig"]))


def test_langchain_is_told_how_to_send_text(server, monkeypatch):
    class OtherVocabulary:  # tiktoken would download its own
        def encode_ordinary(self, text):
            return list(text.encode())

    monkeypatch.setattr("tiktoken.encoding_for_model", lambda name: OtherVocabulary())
    settings = {"model": "bert", "base_url": f"{server.url}/v1", "api_key": "none"}
    with pytest.raises(openai.UnprocessableEntityError, match="check_embedding_ctx_length=False"):
        OpenAIEmbeddings(**settings).embed_query("fig")
    found = OpenAIEmbeddings(**settings, check_embedding_ctx_length=False).embed_documents(SAMPLE)
    np.testing.assert_array_equal(np.float32(found), job(SAMPLE))


@pytest.mark.parametrize("precision", ["high", "fast"])
def test_concurrent_requests_get_the_bits_of_the_stored_job(tmp_path, precision):
    rows = [*texts(150), LONG, "a a a a a a a a a a a a", ""]
    options = {"prompt": "passage: ", "query_prompt": "q: ", "dimensions": 24, "max_tokens": 40}
    done = tokenmill.embed({"text": rows}, BERT, tmp_path / "out", precision=precision, **options)
    edges = np.unique([0, *np.random.default_rng(0).integers(0, len(rows), 40), len(rows)])
    with serving(tmp_path / "out", pass_tokens=150) as client, ThreadPoolExecutor(16) as pool:
        replies = pool.map(lambda a, b: embed(client, rows[a:b]), edges[:-1], edges[1:])
        np.testing.assert_array_equal(np.concatenate(list(replies)), vectors(done.table))
        query = tokenmill.load(tmp_path / "out").embed("fig", prompt="q: ")
        for fields in ({"prompt_name": "query"}, {"input_type": "query"}, {"model": "out:query"}):
            np.testing.assert_array_equal(embed(client, "fig", **fields)[0], query)


@pytest.mark.parametrize(
    "options",
    [{"dtype": "float16"}, {"dtype": "int8"}, {"dtype": "binary"}, {"long": "average"}],
    ids=str,
)
def test_a_served_output_gives_the_numbers_that_it_stores(tmp_path, options):
    rows = ["fig", LONG]
    done = tokenmill.embed(rows, BERT, tmp_path / "out", precision="exact", **options)
    with serving(tmp_path / "out") as client:
        np.testing.assert_array_equal(embed(client, rows), vectors(done.table))


def test_a_job_of_chunks_and_a_template_is_served_one_vector_for_each_text(tmp_path):
    options = {"template": "{a}: {b}", "long": "chunk", "overlap": 2, "max_tokens": 24}
    table = {"a": ["fig"], "b": ["tree"]}
    done = tokenmill.embed(table, BERT, tmp_path / "out", precision="exact", **options)
    with serving(tmp_path / "out") as client:
        np.testing.assert_array_equal(embed(client, "fig: tree"), vectors(done.table))
        np.testing.assert_array_equal(embed(client, LONG), job([LONG], max_tokens=24))


@pytest.mark.parametrize(
    "fields", [{"dimensions": 7}, {"normalize": False}, {"dimensions": 9, "normalize": False}]
)
def test_a_requests_options_act_as_a_jobs(server, fields):
    np.testing.assert_array_equal(embed(server, SAMPLE[:3], **fields), job(SAMPLE[:3], **fields))


def test_requests_options_share_the_weights_and_a_bounded_cache(server):
    model = server.service.models.find("bert")
    for dimensions in range(1, 33):
        for normalize in (None, True, False):
            assert (
                model.task(dimensions=dimensions, normalize=normalize).backend is model.base.backend
            )
    assert model._cached_task.cache_info().currsize == 64


def test_own_token_ids_are_embedded_when_allowed_and_a_bad_one_fails_only_its_request():
    ids = tokenmill.load(BERT).tokenize("fig tree")
    config = {"options": {"precision": "exact"}, "accept_token_ids": True}
    with serving(BERT, **config) as client, ThreadPoolExecutor(8) as pool:
        bodies = [{"inputs": [ids, [10**6]] if turn % 2 else ids} for turn in range(16)]
        replies = list(pool.map(lambda body: client.post("/embed", json=body), bodies))
    right = job(["fig tree"])
    for good, bad in zip(replies[::2], replies[1::2], strict=True):
        np.testing.assert_array_equal(np.float32(good.json()), right)
        assert bad.status_code == 422
        assert bad.json()["error"].startswith("Input 1 cannot be computed: token id 1000000")


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ({"inputs": []}, 400, "is empty"),
        ({"inputs": ["a"] * 2049}, 422, "at most 2,048"),
        ({"inputs": ["a", 1]}, 422, "mixes"),
        ({"inputs": [None]}, 422, "inputs[0]"),
        ({"inputs": "a", "dimensions": 33}, 422, "dimensions 33 is more than the model's 32"),
        ({"inputs": "a", "promt_name": "query"}, 422, "unknown field `promt_name`"),
        ({"inputs": "a", "prompt_name": "code"}, 422, "one of query, document"),
        ({"inputs": "a", "model": "bert:query", "input_type": "passage"}, 422, "different prompts"),
        ({"inputs": ["a", LONG], "truncate": False}, 422, "Input 1 cannot be computed"),
        ({"inputs": "a", "truncation_direction": "left"}, 422, "only cut at their end"),
        ({"inputs": "a", "model": "bert-reranker"}, 422, "is served for rerank"),
    ],
)
def test_a_wrong_request_is_told_why(server, body, status, words):
    reply = server.post("/embed", json=body)
    assert reply.status_code == status
    assert words in reply.json()["error"]


def test_a_query_is_refused_where_only_documents_have_a_prompt():
    options = {"prompt": "passage: ", "pooling": "mean", "precision": "exact"}
    with serving(TINY / "mpnet", options=options) as client:
        reply = client.post("/embed", json={"inputs": "a", "input_type": "query"})
    assert "--query-prompt" in reply.json()["error"]


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (ServerConfig([BERT], options={"pooling": "none"}), "one vector for each input"),
        (ServerConfig([BERT], options={"long": "chunk"}), "one vector for each input"),
        (ServerConfig([BERT], options={"stride": 4}), "--stride is for perplexity"),
        (ServerConfig([BERT, BERT]), "Two models are called bert"),
        (ServerConfig([BERT, LLAMA], names=["a"]), "one --name for each"),
    ],
)
def test_what_cannot_be_served_is_refused_at_the_start(config, words):
    with pytest.raises(RequestError, match=words):
        ServedModels(config)


def test_cohere_and_tei_rank_by_the_jobs_scores(server):
    query, documents = "who plays?", [*SAMPLE[:6], LONG]
    pairs = {"q": [query] * len(documents), "text": documents}
    done = tokenmill.rerank(pairs, RERANKER, query_column="q", precision="exact")
    scores = np.array(done.table["score"].to_pylist())
    order = np.argsort(-scores).tolist()
    asked = {"model": "bert-reranker", "query": query, "top_n": 3}

    second = cohere.ClientV2("none", base_url=server.url).rerank(**asked, documents=documents)
    assert [result.index for result in second.results] == order[:3]
    found = [result.relevance_score for result in second.results]
    np.testing.assert_allclose(found, 1 / (1 + np.exp(-scores[order[:3]])), rtol=1e-12)

    objects = [{"text": text} for text in documents]
    first = cohere.Client("none", base_url=server.url)
    results = first.rerank(**asked, documents=objects, return_documents=True).results
    assert [result.document.text for result in results] == [documents[i] for i in order[:3]]
    with pytest.raises(cohere.UnprocessableEntityError, match="no text in"):
        first.rerank(**asked, documents=objects, rank_fields=["title"])

    body = {"query": query, "texts": documents, "raw_scores": True}
    assert server.post("/rerank", json=body).json() == [
        {"index": index, "score": scores[index]} for index in order
    ]
    refused = server.post("/rerank", json=body | {"truncate": False}).json()["error"]
    assert refused.startswith(f"Input {done.table['truncated'].to_pylist().index(True)} ")


def test_max_tokens_per_doc_cuts_each_document(server):
    def score(document, **fields):
        reply = server.post("/v2/rerank", json={"query": "a", "documents": [document], **fields})
        return reply.json()["results"][0]["relevance_score"]

    assert score("a b c d e", max_tokens_per_doc=2) == score("a b") != score("a b c d e")


def test_teis_tokens_have_their_places_in_bytes(server):
    text = "Ångström 雪 fig"
    (tokens,) = server.post("/tokenize", json={"inputs": text}).json()
    assert [token["id"] for token in tokens] == tokenmill.load(BERT).tokenize(text)
    assert (tokens[0]["text"], tokens[0]["special"], tokens[0]["start"]) == ("[CLS]", True, None)
    pieces = [text.encode()[token["start"] : token["stop"]].decode() for token in tokens[1:-1]]
    assert "".join(pieces) == text.replace(" ", "")
    (query,) = server.post("/tokenize", json={"inputs": "fig", "prompt_name": "query"}).json()
    assert [token["id"] for token in query] == tokenmill.load(BERT).tokenize("search: fig")


def test_info_describes_each_model(server):
    first = server.get("/info").json()
    assert (first["model_id"], first["model_type"]) == ("bert", {"embedding": {"pooling": "mean"}})
    assert "reranker" in server.get("/info?model=bert-reranker").json()["model_type"]
