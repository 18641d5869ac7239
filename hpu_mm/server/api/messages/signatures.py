"""Writes and reads the signature of a thinking block, which clients send back unchanged.

The server stores nothing, so the signature of omitted thinking carries that thinking to the next turn. The
text is encoded, and not encrypted. Other thinking gets a constant, since clients drop unsigned blocks.
"""

import base64
from contextlib import suppress

_PREFIX = "hpu-mm.1."


def signature_of(omitted_thinking: str) -> str:
    return _PREFIX + base64.b64encode(omitted_thinking.encode()).decode()


def thinking_in(signature: object) -> str:
    """Returns the thinking that a signature carries, which is none if another server wrote the signature."""
    if isinstance(signature, str) and signature.startswith(_PREFIX):
        with suppress(ValueError):
            return base64.b64decode(signature.removeprefix(_PREFIX)).decode()
    return ""
