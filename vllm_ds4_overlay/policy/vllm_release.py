"""The one minor release of vLLM that the plugin supports."""

from packaging.version import Version

SUPPORTED = "0.36"
_UNTAGGED = (0, 1)  # what a fork calls its builds when it lacks vLLM's tags


def is_supported(version: str) -> bool:
    """A patch release, release candidate, development build or fork counts as its minor release.

    A build that does not know its release counts too, and only the check of the hooks judges it.
    """
    found = Version(version)
    minor = found.release[:2]
    return minor == Version(SUPPORTED).release or (found.is_devrelease and minor == _UNTAGGED)
