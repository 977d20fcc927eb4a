"""`local()` copies on a replica that has not seen another's write."""

import math

import pytest


@pytest.mark.parametrize("learns_by", ["opening", "flushing"])
def test_a_copy_learns_of_a_reset_that_another_replica_made(cluster, served, learns_by):
    store = cluster.create()
    with served(store) as one, served(store) as other:
        bn = one.session("m", channels=1, convention="running")
        bn.observe([1.0])
        if learns_by == "opening":
            other.session("m").reset()
        with bn.local(flush_every=math.inf) as near:
            if learns_by == "flushing":
                other.session("m").reset()
                near.flush()
            near.observe([2.0])
        assert (bn.state().count, bn.state().mean.item()) == (1, 2)
