import gc

import pytest


@pytest.fixture(autouse=True)
def rare_garbage_collection():
    """Collect garbage less often. Tracing makes many objects, and each full collection walks all of torch."""
    thresholds = gc.get_threshold()
    gc.set_threshold(50_000)
    yield
    gc.set_threshold(*thresholds)
