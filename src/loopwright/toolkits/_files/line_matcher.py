"""Finds the lines that two texts share, in about linear time."""

import difflib
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator

_MAX_STEPS = 4_000_000
"""The work after which the remaining ranges are reported as replaced whole."""


class LineMatcher(difflib.SequenceMatcher[str]):
    """Matches `old_lines` and `new_lines` first at the lines that occur once in each.

    `SequenceMatcher` alone is at least quadratic: it takes minutes for a data file of 1 MB.
    """

    def __init__(self, old_lines: list[str], new_lines: list[str]) -> None:
        super().__init__()
        self._old_lines, self._new_lines = old_lines, new_lines

    def get_matching_blocks(self) -> list[difflib.Match]:
        blocks: list[difflib.Match] = []
        for old_index, new_index in sorted(self._match_lines()):
            size = 0
            if blocks and old_index - blocks[-1].a == new_index - blocks[-1].b == blocks[-1].size:
                size = blocks.pop().size
            blocks.append(difflib.Match(old_index - size, new_index - size, size + 1))
        return [*blocks, difflib.Match(len(self._old_lines), len(self._new_lines), 0)]

    def _match_lines(self) -> Iterator[tuple[int, int]]:
        """Yield the old and new index of each matched line, in any order."""
        old_lines, new_lines, remaining_steps = self._old_lines, self._new_lines, _MAX_STEPS
        ranges = [(range(len(old_lines)), range(len(new_lines)))]
        for old, new in ranges:
            for end, remainder in ((0, slice(1, None)), (-1, slice(-1))):
                while old and new and old_lines[old[end]] == new_lines[new[end]]:
                    yield old[end], new[end]
                    old, new = old[remainder], new[remainder]
            remaining_steps -= len(old) + len(new)
            if not (old and new) or remaining_steps < 0:
                continue
            old_part, new_part = old_lines[old.start : old.stop], new_lines[new.start : new.stop]
            if anchors := _find_anchors(old_part, new_part):
                old_start, new_start = old.start, new.start
                for old_offset, new_offset in anchors:
                    yield (old_stop := old[old_offset]), (new_stop := new[new_offset])
                    ranges.append((range(old_start, old_stop), range(new_start, new_stop)))
                    old_start, new_start = old_stop + 1, new_stop + 1
                ranges.append((range(old_start, old.stop), range(new_start, new.stop)))
            elif (step_count := len(old) * len(new) * min(len(old), len(new))) < remaining_steps:
                remaining_steps -= step_count
                matcher = difflib.SequenceMatcher(None, old_part, new_part)
                for old_offset, new_offset, size in matcher.get_matching_blocks():
                    yield from zip(old[old_offset:][:size], new[new_offset:][:size], strict=True)
            elif len(old) == len(new):  # Repetitive lines that were probably edited in place.
                pairs = zip(old, new, strict=True)
                yield from (pair for pair in pairs if old_lines[pair[0]] == new_lines[pair[1]])


def _find_anchors(old_lines: list[str], new_lines: list[str]) -> list[tuple[int, int]]:
    """Return the indexes of the most lines that are unique in both lists and in the same order."""
    old_counts, new_counts = Counter(old_lines), Counter(new_lines)
    new_indexes = {line: index for index, line in enumerate(new_lines)}
    pairs = [
        (index, new_indexes[line])
        for index, line in enumerate(old_lines)
        if old_counts[line] == new_counts[line] == 1
    ]
    # This is the longest increasing subsequence. `tails` has the best last pair for each length.
    tails: list[tuple[int, int]] = []
    predecessors: dict[tuple[int, int], tuple[int, int] | None] = {}
    for pair in pairs:
        length = bisect_left(tails, pair[1], key=lambda tail: tail[1])
        predecessors[pair] = tails[length - 1] if length else None
        tails[length : length + 1] = [pair]
    anchors = tails[-1:]
    while anchors and (predecessor := predecessors[anchors[-1]]):
        anchors.append(predecessor)
    return anchors[::-1]
