"""Chat templates: how a request becomes the prompt that a model was trained on. Nothing here reads a file.

When a template loads, `profile.build_profile` compiles it (template.py) and finds out what it can print (probing.py).
For each request, `rendering.render` escapes the client's text (escaping.py), repairs the conversation (adapting.py),
runs the template, and places the images (images.py). A template that scans all the messages for each message is kept
from taking quadratic time (scans.py, skipping.py).
"""
