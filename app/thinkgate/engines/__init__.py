"""The servers that run models. An engine takes an `EngineRequest`, and gives the raw text of a reply as deltas.

No other package knows an engine's wire format. Start with `base.py`; each kind of engine has a module that says how it
differs, and docs/adding-an-engine.md shows how to add one.
"""
