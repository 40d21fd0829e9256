"""Grouping forked sequences so that a step reads as few pages as it can."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np


def choose_prefixes(lines: Sequence[Any]) -> tuple[list[int], int]:
    """Return how many leading pages each sequence should read with a group, and the reads saved.

    Each line is an int32 array of a sequence's leading pages. The lines form a tree, whose nodes
    are the prefixes at which they part. A group of n sequences at a node of depth d saves
    (n - 1) * d reads, and a sequence joins only the deepest group on its path, if there is one.
    """
    keys = [line.tobytes() for line in lines]
    members = Counter(keys)
    leaves = sorted(members)  # which puts those with a common prefix side by side
    pages = [np.frombuffer(leaf, np.int32) for leaf in leaves]
    depths, parents = _tree_of(pages)
    levels = np.unique([0, *depths])
    own_levels = levels.searchsorted(depths).tolist()

    # What a subtree saves depends on the depth of the nearest group above it, so work it out for
    # every such level: `without` if its root has no group, and `with_group` if it has one.
    without = np.zeros((len(depths) + 1, len(levels)), np.int64)
    without[: len(leaves)] = np.outer([members[leaf] for leaf in leaves], levels)
    with_group = []
    for node, parent in enumerate(parents):
        with_group.append(without.item(node, own_levels[node]) - depths[node])
        without[parent] += np.maximum(without[node], with_group[node])

    chosen = [0] * (len(depths) + 1)
    for node in reversed(range(len(depths))):
        above = chosen[parents[node]]
        chosen[node] = own_levels[node] if with_group[node] > without.item(node, above) else above
    prefixes = dict(zip(leaves, levels[chosen].tolist(), strict=False))
    return [prefixes[key] for key in keys], without.item(-1, 0)


def _tree_of(leaves: Sequence[Any]) -> tuple[list[int], list[int]]:
    """Return each node's depth and parent, for sorted lines. The root's parent is -1.

    The leaves are the first nodes, and each node comes before its parent.
    """
    depths = list(map(len, leaves))
    parents = [-1] * len(leaves)
    common = [_common_length(*pair) for pair in pairwise(leaves)]
    # Neighbouring subtrees are joined, deepest first. Each is known by its two outermost leaves.
    roots, other_end = list(range(len(leaves))), list(range(len(leaves)))
    for left in sorted(range(len(common)), key=common.__getitem__, reverse=True):
        first, last, node = other_end[left], other_end[left + 1], len(depths)
        parents[roots[left]] = parents[roots[left + 1]] = node
        roots[first] = roots[last] = node
        other_end[first], other_end[last] = last, first
        depths.append(common[left])
        parents.append(-1)
    return depths, parents


def _common_length(one: Any, other: Any) -> int:
    """Count the pages that two lines share. Once they have parted they share no later page."""
    length = min(len(one), len(other))
    return int(np.count_nonzero(one[:length] == other[:length]))
