"""`otel-witness run` puts this folder first on PYTHONPATH, so every child Python imports this."""

import os
import sys


def _start():  # type: ignore[no-untyped-def]  # any Python at all may load this file
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != here]
    try:
        from otel_witness.bootstrap import start

        start(frameworks=True)
    except ImportError as error:
        message = "otel-witness: {} is NOT recorded. Install otel-witness in its environment ({})\n"
        sys.stderr.write(message.format(sys.executable, error))
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")  # the one that this file hides
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


_start()  # type: ignore[no-untyped-call]
