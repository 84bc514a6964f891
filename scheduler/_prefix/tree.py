"""The prompts that the scheduler knows of, as one tree of their hashes. A long prompt takes few nodes."""

from array import array
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol


class Holder(Protocol):
    """A replica's cache, as far as the tree needs to know it."""

    replica_id: str


@dataclass(slots=True, eq=False, repr=False)
class Node:
    """A run of a prompt's pieces with no branch in it.

    Sizes count from the prompt's start: `end` in the engine's tokens, the others as callers estimate them.
    """

    parent: "Node | None" = None  # only the root has none
    hashes: "array[int]" = field(default_factory=lambda: array("Q"))
    ends: "array[int]" = field(default_factory=lambda: array("I"))
    estimate: int = 0  # the last of `ends`
    end: int = 0
    measured: bool = False  # an engine has reported the size, so `end` will not change again
    children: "dict[int, Node] | None" = None  # by first hash; most nodes have none
    holders: dict[Holder, int] = field(default_factory=dict)
    # For the holders that report: the leading tokens on the GPU and in host memory, by the latest report
    # of a prompt that includes this node. They pass `end` only for a prompt that ends here.
    extents: dict[Holder, tuple[int, int]] | None = None
    pins: int = 0  # prompts that end here
    forks: int = 0  # prompts that their replica had up to here and no further

    def _add_child(self, hashes: "array[int]", ends: "array[int]") -> "Node":
        self.children = self.children or {}
        child = self.children[hashes[0]] = Node(self, hashes, ends, ends[-1])
        return child

    def pin(self, hashes: Sequence[int], ends: Sequence[int]) -> "Node":
        """Adds a prompt below this root, and returns where it ends. It stays until that is unpinned."""
        node, at, size = self, 0, len(ends)
        while at < size:
            child = node.children.get(hashes[at]) if node.children else None
            if child is None:
                node = node._add_child(array("Q", hashes[at:size]), array("I", ends[at:]))
                break
            # A hash covers all before it, so the last of a run vouches for the run.
            last = at + len(child.hashes) - 1
            has_run = last < size and hashes[last] == child.hashes[-1]
            node = child if has_run else child._split(hashes[at:size])
            at += len(node.hashes)
        node.pins += 1
        return node

    def unpin(self) -> None:
        self.pins -= 1
        node = self
        while (parent := node.parent) and not node.pins:
            if node.children:
                if len(node.children) == 1:
                    node._join_only_child()
                return
            assert parent.children
            del parent.children[node.hashes[0]]
            node = parent

    def spread(self, tokens: int, estimate: int, *, measured: bool) -> None:
        """Sizes the unmeasured nodes of a prompt that ends here, in proportion to their estimates."""
        anchor, unmeasured = self, []
        while not anchor.measured and anchor.parent:
            unmeasured.append(anchor)
            anchor = anchor.parent
        if unmeasured:
            scale = max(0, tokens - anchor.end) / max(1, estimate - anchor.estimate)
            for node in unmeasured:
                beyond = (node.estimate if node.estimate < estimate else estimate) - anchor.estimate
                node.end = anchor.end + int(beyond * scale) if beyond > 0 else anchor.end
                node.measured = measured

    def _split(self, other: Sequence[int]) -> "Node":
        """Puts the leading pieces that `other` shares into a new parent."""
        parent, run = self.parent, self.hashes
        assert parent
        most = min(len(run) - 1, len(other))
        shared = bisect_left(range(most), True, 1, key=lambda at: run[at] != other[at])
        upper = parent._add_child(run[:shared], self.ends[:shared])
        # Callers may give one hash different sizes, so these estimates need not rise.
        share = min(1, max(0, upper.estimate - parent.estimate) / max(1, self.estimate - parent.estimate))
        upper.end = parent.end + int(share * (self.end - parent.end))
        upper.measured, upper.holders = self.measured, self.holders.copy()
        upper.extents = (
            None
            if not self.extents
            else {
                holder: (min(gpu, upper.end), min(host, upper.end))
                for holder, (gpu, host) in self.extents.items()
            }
        )
        upper.children = {run[shared]: self}
        self.parent, self.hashes, self.ends = upper, run[shared:], self.ends[shared:]
        return upper

    def _join_only_child(self) -> None:
        """No prompt ends or branches here, so the two have the same holders."""
        assert self.children
        assert self.parent
        assert self.parent.children
        (child,) = self.children.values()
        if child.measured == self.measured:
            child.parent = self.parent
            child.hashes, child.ends = self.hashes + child.hashes, self.ends + child.ends
            self.parent.children[self.hashes[0]] = child
