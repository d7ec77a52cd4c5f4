"""The inspector: a static page, and the route that runs a request for it."""
