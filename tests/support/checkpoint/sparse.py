"""A checkpoint of real headers over filler, or over holes, which take almost no disk."""

import json
import math
import struct

from vllm_ds4_overlay.models import read_model
from vllm_ds4_overlay.sharding.tensors import DTYPE_BYTES

_FILLER = struct.pack("<f", 2.0)


def planned_tensors(config):
    model = read_model(config)
    specs = (*model.target_tensors, *model.draft_tensors)
    return [(name, spec.dtype, spec.shape) for spec in specs for name in spec.names()]


def write_file(path, tensors, filled=True):
    header, end = {}, 0
    for name, dtype, shape in tensors:
        start, end = end, end + math.prod(shape) * DTYPE_BYTES[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    encoded = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(encoded)) + encoded)
        if filled:
            file.write(_FILLER * (end // len(_FILLER)) + _FILLER[: end % len(_FILLER)])
        else:
            file.truncate(file.tell() + end)


def write_sparse(folder, config, tensors, files, filled=True):
    """Returns the weight files."""
    paths = [folder / f"model-{n + 1:05}-of-{files:05}.safetensors" for n in range(files)]
    for number, path in enumerate(paths):
        write_file(path, tensors[number::files], filled)
    placed = {name: paths[number % files].name for number, (name, *_) in enumerate(tensors)}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": placed}))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text('{"model": {}}')
    return paths
