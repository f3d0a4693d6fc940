"""Hides secrets in this process's command line, which every user of the host can read."""

import sys

from vllm_ds4_overlay.base.secrets import redact, secrets_in


def hide_secret_arguments() -> None:
    if secrets := secrets_in(sys.argv[1:]):
        from setproctitle import setproctitle

        title = " ".join(redact(word, secrets) for word in sys.orig_argv)
        setproctitle(title.encode(errors="replace").decode())
