from tests.hooks.support import runtime  # noqa: F401
