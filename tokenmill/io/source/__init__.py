"""Find a job's inputs, and read their rows.

In the order that a row meets them:

    discovery   arguments to files, each an `inputs.InputFile`; `memory` takes Python's objects
    columns     settles which column to read, in the job's `reading.Reading`
    readers     a file to a stream of pieces, which are Arrow tables, by its reader in `formats`
    records     for formats without a schema, Python's values to a piece; `kinds` says what they are
    corpus      the pieces of all files, as the rows that shards cover
    values      a piece to the texts, ids or chats that a task computes on
"""
