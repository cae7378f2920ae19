import resource

from spmd_compiler.runtime.call_stack import in_one_chunk

CALLS = 5_000


def descend(depth):
    for _ in range(CALLS if depth else 0):
        descend(0)
    return depth and 1 + descend(depth - 1)


def test_calls_at_any_depth_map_no_memory():
    """Without it, each call at a chunk's edge touches a new page."""
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    assert in_one_chunk(descend)(depth=400) == 400
    assert resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before < CALLS
