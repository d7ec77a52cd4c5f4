"""Describes a format as data, lists the built-in ones, and writes in them. It also reads tools' JSON Schemas."""
