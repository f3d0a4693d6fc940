from vllm_ds4_overlay.lab.demo.server import (  # noqa: F401
    ONLY_THE_SIMULATOR,
    STOCK_TOLERANCE,
    errors_against,
)

TOLERANCE = STOCK_TOLERANCE
