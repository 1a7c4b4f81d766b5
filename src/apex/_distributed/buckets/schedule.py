"""When each bucket of gradients leaves during backward, so that ranks which differ still make the same calls.

A round is always: all buckets but the last in an agreed order, a vote on whether anything was unusual, the last
bucket. A bucket leaves when a gradient arrives that is known to come after all of its own, whether or not those came.
One that comes later than that is unusual: the ranks then compare notes, and send its bucket again.

NCCL also needs a bucket to leave at the same point among the other calls of backward on every rank.
"""

import bisect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from apex._distributed.agreement import largest_on_any_rank
from apex._runtime.torch_private.groups import collective_counter

Send = Callable[[int], None]

_SPOILT, _LATE = 1, 2  # why a gradient must be sent again: its backward pass failed, or it came after its bucket left


class Schedule:
    """Parameters and buckets are known by their numbers, which must be the same on all ranks of `group`."""

    # Set by whatever sends and receives during backward. No gradient is sure to come between two such exchanges on
    # every rank, and groups do not count them, so buckets then wait for the end.
    backward_has_messages = False

    def __init__(self, group: Any) -> None:
        self._group = group
        # What the ranks have agreed on.
        self._places: dict[int, float] = {}  # how far into backward each gradient arrives
        self._late: set[int] = set()
        self._repeated: set[int] = set()  # these arrive several times, so they say nothing about the others
        # If backward has collectives of its own, such as SyncBatchNorm's, buckets may leave only at points that
        # every rank passes: the gradients that come right after one.
        self._anchors: set[int] | None = None
        self._any_has_messages = False
        self._sent = 0
        self._resend: dict[int, int] = {}
        self.plan([], 0)

    @property
    def sent(self) -> int:
        """How many buckets have left in a round that is not finished."""
        return self._sent

    def place_of(self, index: int) -> float:
        return math.inf if index in self._late else self._places.get(index, 0.0)

    def plan(self, buckets: Sequence[Sequence[int]], count: int) -> None:
        """Set the members of each bucket, out of `count` parameters."""
        self._buckets, self._count = buckets, count
        ends = [max(map(self.place_of, members)) for members in buckets]
        self._sequence = sorted(range(len(buckets)), key=ends.__getitem__)
        self._turn_of = {index: turn for turn, bucket in enumerate(self._sequence) for index in buckets[bucket]}
        early_ends = sorted(ends)[:-1]
        triggers = set(self._places if self._anchors is None else self._anchors) - self._late - self._repeated
        self._due_after = {index: bisect.bisect_right(early_ends, self._places[index]) for index in triggers}

    def begin(self, check: Callable[[], None] | None = None) -> None:
        """Start a round. One that a failure left unfinished goes on, since other ranks may be waiting in it.

        `check` is a collective that must pass before any bucket leaves. It runs at the end, where all ranks meet.
        """
        self._check = check
        self._overlaps = not (check or self.backward_has_messages or self._any_has_messages)
        if self._sent:
            self._resend = {index: _SPOILT for index, turn in self._turn_of.items() if turn < self._sent}
        self._arrivals: dict[int, bool] = {}  # in order: whether each came right after a collective of someone else's
        self._again: set[int] = set()
        self._count_collectives = collective_counter(self._group)
        self._collectives, self._saw_others = self._count_collectives(), False

    def arrive(self, index: int, send: Send) -> None:
        arrivals, sent = self._arrivals, self._sent
        if index in arrivals:
            self._again.add(index)
            del arrivals[index]
        arrivals[index] = self._count_collectives() != self._collectives and self._others_have_communicated()
        if self._turn_of.get(index, sent) < sent:
            self._resend.setdefault(index, _LATE)
        if self._overlaps and self._due_after.get(index, 0) > sent:
            self._send_up_to(self._due_after[index], send)

    def finish(self, send: Send, device: torch.device, is_unusual: bool = False) -> bool:
        """Send all that is left. Returns whether any rank said `is_unusual`, or the order has changed."""
        self._others_have_communicated()
        if self._check is not None:
            self._check()
        has_news = bool(
            self._resend
            or not self._arrivals.keys() <= self._places.keys()
            or (self._saw_others and self._anchors is None)
        )
        self._send_up_to(len(self._sequence) - 1, send)
        vote = largest_on_any_rank([has_news, is_unusual, self.backward_has_messages], device, self._group)
        has_news, is_unusual, self._any_has_messages = map(bool, vote)
        self._send_up_to(len(self._sequence), send)
        if has_news:
            self._compare_notes(send, device)
        self._sent, self._resend, self._check = 0, {}, None
        return has_news or is_unusual

    def _send_up_to(self, end: int, send: Send) -> None:
        while self._sent < end:
            send(self._sequence[self._sent])
            self._sent += 1
        self._collectives = self._count_collectives()

    def _others_have_communicated(self) -> bool:
        before, self._collectives = self._collectives, self._count_collectives()
        self._saw_others |= before != self._collectives
        return before != self._collectives

    def _compare_notes(self, send: Send, device: torch.device) -> None:
        here = {index: turn / len(self._arrivals) for turn, index in enumerate(self._arrivals, 1)}
        notes = [
            [here.get(i, 0), self._resend.get(i, 0), i in self._again, self._arrivals.get(i, 0), i not in here]
            for i in range(self._count)
        ]
        *notes, (saw_others, *_) = largest_on_any_rank([*notes, [self._saw_others] * 5], device, self._group)
        places, resend, again, follows_others, is_missed = ({i: x for i, x in enumerate(c) if x} for c in zip(*notes))
        for bucket in self._sequence:
            if not resend.keys().isdisjoint(self._buckets[bucket]):
                send(bucket)
        if places.keys() - self._places.keys() or again.keys() - self._repeated:
            self._places.update(places)
        else:  # the order is known, and these do not keep to it
            self._late.update(index for index, reason in resend.items() if reason == _LATE)
        self._repeated.update(again)
        if saw_others:
            self._anchors = (self._anchors or set()) | (follows_others.keys() - is_missed.keys())
        self.plan(self._buckets, self._count)
