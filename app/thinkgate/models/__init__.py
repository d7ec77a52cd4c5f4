"""The models that the gateway serves: each is an engine, and a chat template once it is asked to chat."""
