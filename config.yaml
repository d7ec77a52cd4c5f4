# thinkgate serve --config config.yaml
# docs/configuration.md describes every key. Relative paths start at this file.

# api_keys:
#   - {name: ci, key: "${CI_KEY}"}   # ${NAME} is read from the environment
#   - {name: ann, key: "${ANNS_KEY}", models: [qwen3], concurrent_requests: 8}
# traces: failures                   # record each request that goes wrong
# remember_reasoning: false          # store nothing of a tool loop's reasoning, not even encrypted

models:
  qwen3:                             # the name that clients ask for
    upstream: http://127.0.0.1:8000  # the only required key
    engine: auto                     # vllm, lmdeploy, trtllm, llamacpp, sglang, ollama, transformers, generic
    parser: auto                     # a name from docs/formats.md, or a format written out in place
    # upstream_model: Qwen/Qwen3-8B  # default: this name if the engine lists it, else its only model
    # template: Qwen/Qwen3-8B        # a .jinja file, a model folder or a Hugging Face id; default: ask the engine
    timeouts:
      first_token: 600
      idle: 300

# store: redis://127.0.0.1:6379      # default: SQLite in the user's data folder
