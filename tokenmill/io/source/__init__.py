"""Find a job's inputs, and read their rows.

In the order that a row meets them:

    discovery   arguments to files, each an `inputs.InputFile`; `memory` takes Python's objects
    columns     settles which column to read, in the job's `reading.Reading`
    pieces      a file to a stream of small Arrow tables, by its reader in `formats`
    loose_rows  Python values, as from JSON or CSV, to a piece; `kinds` says what they hold
    schemas     gives the pieces of all files one schema
    corpus      the pieces of all files, as the rows that shards cover
    values      a piece to the texts, ids or chats that a task computes on
"""
