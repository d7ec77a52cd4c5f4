"""The models that the gateway serves. Each is an engine, and also a chat template once it is asked to chat.

registry.py     a client's name for a model -> Model
upstream.py     Model -> the Engine that is there now
chat_model.py   Engine and template -> ChatModel
"""
