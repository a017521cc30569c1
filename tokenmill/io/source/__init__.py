"""Find a job's inputs, and read their rows.

In the order that a row meets them:

    discovery   arguments to files, each an `inputs.InputFile`; `memory` takes Python's objects
                `listing` asks the storage, and `globs` match paths
    peek        settles the job's `reading.Reading` from the first files; `columns` chooses one
    names       gives each file its name in `_file`
    units       says which files, or row groups, are read as one `stream`
    pieces      a file to a stream of small Arrow tables, by its reader in `formats`
    loose_rows  Python values, as from JSON or CSV, to a piece; `kinds` says what they hold
    nested      follows a name such as meta.text
    schemas     gives the pieces of all files one schema
    shards      cuts a stream's pieces into shards
    hashes      knows a row by its content
    values      a piece to the texts, ids or chats that a task computes on
"""
