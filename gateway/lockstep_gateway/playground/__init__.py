"""The playground's files. They hold nothing of the server's, so they need no key."""

from importlib.resources import files
from types import MappingProxyType

from fastapi import Request, Response

_MEDIA_TYPES = MappingProxyType(
    {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
)
_FILES = MappingProxyType(
    {
        "/" if file.name == "index.html" else f"/playground/{file.name}": file
        for file in files(__name__).iterdir()
        if file.name.rpartition(".")[2] in _MEDIA_TYPES
    }
)
_HEADERS = MappingProxyType(
    {
        # Trusted types make the browser refuse any string as markup, whatever a script tries.
        "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'; require-trusted-types-for 'script'",
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "no-cache",
    }
)

PATHS = frozenset(_FILES)


def serve_file(request: Request) -> Response:
    file = _FILES[request.scope["path"]]
    media_type = _MEDIA_TYPES[file.name.rpartition(".")[2]]
    return Response(file.read_bytes(), headers=_HEADERS, media_type=media_type)
