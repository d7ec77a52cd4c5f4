"""Stored responses and traces. docs/storage.md describes the layout, which users' data depends on."""
