"""Text that a client hands back without reading it, such as hidden thinking or a summary.

The vendors encrypt it. We only encode it, since the server keeps no secret from its clients.
"""

import base64

_PREFIX = "sglang-cohere.1."


def sealed(text: str) -> str:
    return _PREFIX + base64.b64encode(text.encode()).decode()


def unsealed(seal: str) -> str | None:
    """None for what another server has sealed."""
    if not seal.startswith(_PREFIX):
        return None
    try:
        return base64.b64decode(seal.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        raise ValueError("Encrypted content or a signature came back damaged.") from None
