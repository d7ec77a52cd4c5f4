"""Writes grammars that hold a model to valid calls, from its format's description and the tools' schemas.

A grammar has to agree with the other two uses of a description: it accepts what the writer writes, and the reader reads
whatever it accepts. It also has to agree with the check of a finished call. Where it cannot say exactly what a schema
says, it allows more and never less, since a model that is refused a valid value writes a wrong one in its place.

A grammar is built as a tree, and then printed for one kind of engine. Start with calls.py.

    calls.py                  the markup around a call's arguments
    tags.py, literals.py      the arguments: as pairs of tags, or as an object literal
    containers.py             an object's members in any order, and an array's items
    strings.py, numbers.py    single values
    patterns.py, automata.py  which texts a string may hold
    tree.py, gbnf.py          the tree, and its printers
"""
