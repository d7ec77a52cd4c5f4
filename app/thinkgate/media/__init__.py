"""Gets a client's images, and checks them. A client's own string never reaches an engine, since some would open it."""
