"""Semantic search: embed a corpus in chunks, then query it with DuckDB.

python examples/search.py CORPUS OUT "a question"
"""

import sys

import duckdb

import tokenmill

corpus, output, question = sys.argv[1:]
model = "sentence-transformers/all-MiniLM-L6-v2"

# A second run finds the work done, and embeds only files that are new.
tokenmill.embed(corpus, model, output, long="chunk", overlap=32)

# Loading the output, not the model, gives the query the same settings as the corpus.
query = tokenmill.load(output).embed_query(question)
hits = duckdb.execute(
    "SELECT list_dot_product(embedding, ?::FLOAT[]) AS score, text FROM read_parquet(?) "
    "WHERE _error IS NULL ORDER BY score DESC LIMIT 3",
    [query.tolist(), f"{output}/*.parquet"],
)
for score, text in hits.fetchall():
    print(f"{score:.3f}  {text!r}")
