"""Filter training data: score each row, and keep the half that a model finds most natural.

python examples/filter.py CORPUS SCORES KEPT.parquet
"""

import sys

import duckdb

import tokenmill

corpus, scores, kept = sys.argv[1:]

summary = tokenmill.perplexity(corpus, "HuggingFaceTB/SmolLM2-135M-Instruct", scores)
threshold = summary.quantiles["0.5"]
rows = duckdb.read_parquet(f"{scores}/*.parquet").filter(f"perplexity <= {threshold}")
rows.write_parquet(kept)
print(f"Kept {len(rows)} of {summary.rows} rows, with a perplexity up to {threshold:.1f}.")
