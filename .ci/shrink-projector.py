"""Copies a vision projector, so that a CPU can read an image in seconds, as one tile and not up to 17."""

import sys

import gguf

TILING = "clip.vision.preproc_image_size"

original, copy = gguf.GGUFReader(sys.argv[1]), gguf.GGUFWriter(sys.argv[2], arch="clip")
for name, field in original.fields.items():
    if name not in (TILING, "general.architecture") and not name.startswith("GGUF."):
        kind, *item_kind = field.types
        copy.add_key_value(name, field.contents(), kind, *item_kind)
for tensor in original.tensors:
    copy.add_tensor(tensor.name, tensor.data)
for write in copy.write_header_to_file, copy.write_kv_data_to_file, copy.write_tensors_to_file, copy.close:
    write()
