import gc

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis.internal.conjecture import providers

# Hypothesis mixes in the literals of whatever modules are imported, so the cases would depend on the order of tests.
providers.is_local_module_file = lambda path: False

settings.register_profile(
    "thorough", max_examples=150, derandomize=False, deadline=None, suppress_health_check=list(HealthCheck)
)
# Shrinking a failure takes minutes.
settings.register_profile(
    "quick",
    settings.get_profile("thorough"),
    max_examples=12,
    derandomize=True,
    phases=[Phase.explicit, Phase.generate],
)
settings.load_profile("quick")
torch.set_num_threads(1)
gc.set_threshold(50_000)  # tracing makes many objects, and each full collection walks all of torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    """Importing torch's test utilities loads a profile of theirs, which would hold for every later file."""
    profile = settings.get_current_profile_name()
    try:
        return (yield)
    finally:
        settings.load_profile(profile)
