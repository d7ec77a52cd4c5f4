"""Stored responses, traces and thoughts. docs/storage.md describes the layout, which users' data depends on."""
