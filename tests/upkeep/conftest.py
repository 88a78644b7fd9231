from tests.journal.conftest import small_segments

__all__ = ["small_segments"]
