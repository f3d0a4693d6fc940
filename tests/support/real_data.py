"""Real configs and tensor lists, from `shared/data` beside the checkout if that exists."""

import csv
import gzip
import json

import pytest

from tests.support import ROOT

DATA = ROOT.parent / "shared" / "data"
FLASH, FLASH_0731 = "DeepSeek-V4-Flash", "DeepSeek-V4-Flash-0731"
needs_real_data = pytest.mark.skipif(not DATA.is_dir(), reason="the real configs are not at hand")


def config_folder(model):
    return DATA / "configs" / model


def real_config(model):
    return json.loads((config_folder(model) / "config.json").read_text())


def real_tensors(model):
    """Name, safetensors dtype and shape."""
    with gzip.open(DATA / "tensors" / f"{model}.tsv.gz", "rt") as file:
        rows = csv.DictReader(file, delimiter="\t")
        return [(row["name"], row["dtype"], tuple(json.loads(row["shape"]))) for row in rows]


# Worked out from the released tensor list, without this package.
GIB_PER_RANK_0731 = {
    3: {"even": 52.76, "padded 128": 59.09, "rotated": 53.12},
    5: {"even": 32.23, "padded 128": 39.83, "rotated": 32.17},
    6: {"even": 27.09, "padded 128": 30.53, "rotated": 26.86},
    7: {"even": 23.43, "padded 128": 30.48, "rotated": 23.11},
}
