"""`vllm-ds4 client`."""

import json
from typing import Annotated

import typer
from typer import Argument, Option

from vllm_ds4_overlay.cli.serve import VLLM_FLAGS, OverridesArgument
from vllm_ds4_overlay.client import arguments


def opencode(
    invocation: typer.Context,
    profile: Annotated[str, Argument(help="The server's profile: a name or a file.")],
    overrides: OverridesArgument = None,
    url: Annotated[str | None, Option(help="The server, as seen from another machine.")] = None,
    context: Annotated[str | None, Option(help="Default: the profile's MAX_MODEL_LEN.")] = None,
    small_model: Annotated[
        str | None, Option(help="PROVIDER/MODEL for titles, so that they evict no session.")
    ] = None,
) -> None:
    """Print an opencode.json whose context, sampling and endpoint match the server's."""
    from vllm_ds4_overlay.client.endpoint import base_url
    from vllm_ds4_overlay.client.opencode import configuration
    from vllm_ds4_overlay.client.profiles import load_launch

    launch, needs_key = load_launch(profile, overrides or (), invocation.meta[VLLM_FLAGS])
    tokens = None if context is None else arguments.count(context, "--context", 1)
    settings = configuration(launch, needs_key, base_url(url or launch.url), tokens, small_model)
    print(json.dumps(settings, indent=2))
