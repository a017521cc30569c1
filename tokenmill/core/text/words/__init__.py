"""Tokenize by words, since most of a corpus's words have come before.

cuts     where a tokenizer's texts can be cut into words without changing a token
kernels  find those places in UTF-8; look words up in a hash table
encoder  get new words' tokens from the tokenizer
cache    the table, and the tokens of texts from it
"""
