"""Reads a model's text as it arrives, by its format's description. Start with cursor.py, and then parser.py.

Each reader handles one level of a reply, and calls those below it:

    inline.py, channels.py        a whole turn; mentions.py reads its text
      sections.py                 a run of calls
        call.py                   one call; boundaries.py finds where it begins and ends
          literals.py, tags.py    its arguments

All of them read through the cursor, write to the output, and share one state. faults.py words why they give up.
"""
