"""Describes a format as data, lists the built-in ones, and writes calls in them."""
