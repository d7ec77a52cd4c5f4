"""Where a chat template comes from: a file, a folder, a GGUF file or Hugging Face. `files.load_source` finds one."""
