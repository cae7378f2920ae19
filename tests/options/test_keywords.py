"""The typed keywords and the parser describe the same options."""

import re
from datetime import timedelta

import pytest

from spmd_compiler.options.keywords import BackendOptions, PlanOptions
from spmd_compiler.options.parse import parse_options

NOT_THE_DEFAULT = {
    "mesh": (2, 2),
    "shard": -1,
    "strict": True,
    "machine": "h100",
    "memory_budget": "1GiB",
    "gradient_dtype": "bfloat16",
    "halo_depth": 2,
    "mode": "reduce-overhead",
    "check": "always",
    "broadcast_weights": True,
    "timeout": timedelta(seconds=5),
    "kernels": False,
    "keep_freed_memory": False,
}


@pytest.mark.parametrize("name", BackendOptions.__annotations__)
def test_every_keyword_has_an_effect(name):
    assert parse_options({name: NOT_THE_DEFAULT[name]}) != parse_options({})


def test_the_parser_reads_only_the_keywords():
    read = set()

    class Recording(dict):
        def get(self, name, default=None):
            read.add(name)
            return super().get(name, default)

    parse_options(Recording(strict=True))
    assert read == set(BackendOptions.__annotations__)


def test_every_keyword_is_documented():
    documented = re.findall(r"^ +(\w+): ", PlanOptions.__doc__ + BackendOptions.__doc__, re.MULTILINE)
    assert documented == list(BackendOptions.__annotations__)
