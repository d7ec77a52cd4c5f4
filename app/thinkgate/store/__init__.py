"""Stored responses. docs/storage.md describes the layout, which users' data depends on."""
