"""The configuration: its schema, and the reading of config.yaml."""
