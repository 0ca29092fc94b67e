"""An HTTP server with OpenAI's interface. `Server` is public."""

import importlib.util

if not all(map(importlib.util.find_spec, ("fastapi", "prometheus_client", "uvicorn"))):
    raise ImportError('The server needs three more packages. Install them with: pip install "jaxinfer[serve]"')

from jaxinfer.serve.server import Server

__all__ = ["Server"]
