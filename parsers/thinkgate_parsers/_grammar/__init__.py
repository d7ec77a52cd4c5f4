"""Writes grammars that hold a model to valid calls, from its format's description and the tools' schemas.

A grammar is in GBNF, which llama.cpp and xgrammar both read. It has to agree with the other two uses of a description:
it accepts what the writer writes, and the reader reads whatever it accepts.

Start with calls.py. It uses literals.py for the arguments, and both write their rules with gbnf.py.
"""
