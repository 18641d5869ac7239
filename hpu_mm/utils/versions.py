"""Reads the versions of installed packages from their metadata, without importing the packages."""

import platform
from contextlib import suppress
from importlib import metadata

_PACKAGES = (
    "hpu-mm",
    "torch",
    "habana-torch-plugin",
    "optimum-habana",
    "transformers",
    "tokenizers",
    "numpy",
    "pillow",
    "av",
    "ray",
)


def version_of(package: str) -> str | None:
    """Returns a package's version, or None if the package is not installed."""
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None


def versions() -> dict[str, str]:
    """Returns the versions of Python, the operating system and the main packages, for reports."""
    installed = {name: version for name in _PACKAGES if (version := version_of(name))}
    return {"python": platform.python_version(), "system": platform.platform(), **installed}
