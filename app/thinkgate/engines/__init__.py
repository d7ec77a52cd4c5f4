"""Raw-text engines. Each takes an EngineRequest and gives deltas; docs/adding-an-engine.md shows how to add one."""
