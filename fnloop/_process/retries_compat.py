"""Keeps clients' retries from drawing from Python's global generator.

They draw their pauses from it in background threads, so a server's outage would change the
run's own draws. No client has a setting for this, so its modules get another generator.
"""

import random
import sys
from typing import Final

_MODULES: Final = (
    "botocore.retryhandler",
    "gcsfs.retry",
    "mlflow.store.tracking.sqlalchemy_store",
    "mlflow.utils.request_utils",
    "mlflow.utils.rest_utils",
    "urllib3.util.retry",
)
_GENERATOR: Final = random.SystemRandom()


def separate_their_draws() -> None:
    """Call this once a client is imported, and before it works beside the run."""
    for name in _MODULES:
        if getattr(module := sys.modules.get(name), "random", None) is random:
            vars(module)["random"] = _GENERATOR
    if backoff := getattr(sys.modules.get("botocore.retries.standard"), "ExponentialBackoff", None):
        init = backoff.__init__
        given = init.__defaults__ or ()
        init.__defaults__ = tuple(_GENERATOR.random if d is random.random else d for d in given)
