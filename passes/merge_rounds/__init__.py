"""Coalesce small messages into one all-to-all, so that ranks wait for each other once instead of twice.

The usual case is a norm followed by a convolution. The norm all-reduces its statistics, and the convolution exchanges
a halo. Each is a round, in which a rank waits for others, and the second depends on the first. Both are so small that
their cost is latency. The pass removes the dependency with a little extra computation on the halo slices, which are
the few rows that a rank reads from its neighbours.

In the forward, the halo is sent early. Its slices leave before they are normalized, and the receiver normalizes them:

    before:  m = redistribute(moments(x))           after:  s = start([x, moments(x)])
             y = relu(sub(x, m.mean))                       m = redistribute(moments(x), wait(s, 1))
             h = halo_exchange(y)                           y = relu(sub(x, m.mean))
                                                            ys = map_slices(relu, map_slices(sub, wait(s, 0), m.mean))
                                                            h = halo_exchange(y, ys)

In the backward, the halo is sent late. There the exchange adds rows of a gradient `p` into their owners' rows, and
the norm then sums over all rows. To a sum over all ranks it makes no difference which rank counts a row, so each
rank counts those that it is about to send. It needs the halo slices `xs` of `x` for that, which the forward fetched:

    before:  g = halo_exchange(p)                   after:  a = sum(mul(kept_rows(p), x))
             t = redistribute(sum(mul(g, x)))               b = map_slices(sum, map_slices(mul, sent_rows(p), xs))
                                                            c = add_slices(a, b)
                                                            s = start([p, c])
                                                            g = halo_exchange(p, wait(s, 0))
                                                            t = redistribute(c, wait(s, 1))

Messages that do not depend on each other, such as those of parallel branches, are the simple case of either rewrite.

`choose.py` decides which messages to coalesce, `rewrite.py` changes the graph, and `rowwise.py` says which ops can be
applied to halo slices.
"""

from spmd_compiler import ir
from spmd_compiler.passes.merge_rounds.choose import choose_members
from spmd_compiler.passes.merge_rounds.rewrite import coalesce


def merge_rounds(program: ir.Program) -> None:
    coalesce(program.graph, choose_members(program))
