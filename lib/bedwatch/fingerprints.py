"""Short hashes of settings and inputs."""

import hashlib
import json

from pydantic_core import to_jsonable_python


def compute_fingerprint(*values: object) -> str:
    """Return the first 12 hex digits of the SHA-256 of `values` as JSON."""
    return hashlib.sha256(json.dumps(to_jsonable_python(values)).encode()).hexdigest()[:12]
