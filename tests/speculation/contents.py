"""Reads what a cache holds of one sequence, by the rules of the docs and not by the library's code."""

import numpy as np


def contents(cache, row):
    """By layer and array. Pages become `[tokens, ...]`, cut to the cached length."""
    length, found = int(cache.lengths[row]), {}
    for group in cache.groups.values():
        table, dcp, run = np.asarray(group.blocks.table[row]), group.spec.dcp_size, cache.options.dcp_interleave
        for layer, pool in group.pools.items():
            for name, array in pool.items():
                if name == "pages":
                    column, within = np.divmod(np.arange(length), cache.page_size * dcp)
                    offset = within // run % dcp * cache.page_size + within // (dcp * run) * run + within % run
                    found[layer, name] = np.asarray(array)[table[column], :, :, offset]
                else:
                    found[layer, name] = np.asarray(array)[table[0]]
    return found


def assert_same_contents(got, expected):
    assert got.keys() == expected.keys()
    for key in got:
        np.testing.assert_allclose(got[key], expected[key], atol=1e-4, err_msg=str(key))
