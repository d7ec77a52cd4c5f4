"""HTTP to an engine: the connection pool, the event stream, and what failures mean."""
