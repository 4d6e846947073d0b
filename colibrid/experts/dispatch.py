"""Decides which drive reads which piece, and what happens when one fails. It has no clock, lock or file."""

from collections.abc import Sequence

import structlog

from colibrid.experts.drive_queue import DriveQueue
from colibrid.experts.fetch import Fetch, Piece, State
from colibrid.extensions.formats import ceil_div

log = structlog.get_logger()

MAX_PIECE = 8 << 20
PIECE_SECONDS = 0.004  # a piece in flight cannot be overtaken, so on a slow drive pieces are small
TRIES_PER_DRIVE = 2


class Dispatcher:
    def __init__(self, queues: Sequence[DriveQueue]) -> None:
        self.queues = queues

    def submit(self, fetch: Fetch, now: float) -> None:
        pieces = fetch.pieces()
        fetch.unread = sum(piece.length for piece in pieces)
        for piece in pieces:
            self._assign(piece, now)

    def hurry(self, fetch: Fetch, priority: int, now: float) -> None:
        if priority < fetch.priority:
            pieces = self._withdraw(fetch)
            fetch.priority = priority
            for piece in pieces:
                self._assign(piece, now)

    def end(self, fetch: Fetch, state: State, error: str = "") -> None:
        if fetch.state is State.PENDING:
            fetch.state, fetch.error = state, error
            self._withdraw(fetch)

    def succeeded(self, queue: DriveQueue, piece: Piece, now: float) -> None:
        queue.finish(piece, now, good=True)
        piece.fetch.unread -= piece.length
        piece.fetch.bytes_read += piece.length
        if queue.outages and piece.started >= queue.benched_until:
            queue.outages = 0
            log.info("the drive is back in use", drive=queue.drive.name)

    def failed(self, queue: DriveQueue, piece: Piece, cause: str, now: float) -> None:
        queue.finish(piece, now, good=False)
        piece.failures += (queue.drive.name,)
        error = self._bench(queue, piece, cause, now)
        if piece.fetch.state is State.PENDING:
            piece.fetch.error = error
        self._assign(piece, now)

    def check_stalls(self, now: float) -> None:
        for queue in self.queues:
            queue.look_for_stalls(now)
        for queue in self.queues:
            for piece in queue.stalled():
                error = self._bench(queue, piece, f"no answer in {now - piece.started:.0f} s", now)
                has_alternative = not all(other.is_benched(now) for other in self._holders(piece))
                if has_alternative or piece in queue.given_up():
                    self.end(piece.fetch, State.STALLED, error)

    def _bench(self, queue: DriveQueue, piece: Piece, cause: str, now: float) -> str:
        error = f"{queue.drive.folder / piece.extent.shard}: {cause}"
        if not queue.outages:
            log.warning("a read failed, so the drive is benched", drive=queue.drive.name, error=error)
        queue.bench(now)
        orphans, queue.waiting = queue.waiting, []
        for orphan in orphans:
            self._assign(orphan, now)
        return error

    def _withdraw(self, fetch: Fetch) -> list[Piece]:
        withdrawn = []
        for queue in self.queues:
            withdrawn += [piece for piece in queue.waiting if piece.fetch is fetch]
            queue.waiting = [piece for piece in queue.waiting if piece.fetch is not fetch]
        return withdrawn

    def _holders(self, piece: Piece) -> list[DriveQueue]:
        return [
            queue
            for queue in self.queues
            if piece.extent.shard in queue.drive.shards
            and piece.failures.count(queue.drive.name) < TRIES_PER_DRIVE
            and not queue.cannot_serve(piece)
        ]

    def _assign(self, piece: Piece, now: float) -> None:
        fetch = piece.fetch
        if fetch.state is not State.PENDING:
            return
        holders = self._holders(piece)
        if not holders:
            home = next(queue.drive.folder for queue in self.queues if piece.extent.shard in queue.drive.shards)
            self.end(fetch, State.FAILED, fetch.error or f"{home / piece.extent.shard}: its drive does not answer")
            return
        if len(holders) > 1:  # a benched drive is the last resort, and one with a late read the very last
            trouble = [(bool(queue.late(now)), queue.is_benched(now)) for queue in holders]
            holders = [queue for queue, level in zip(holders, trouble, strict=True) if level == min(trouble)]
        block, start = piece.block, 0
        for queue, blocks in zip(holders, _stripe(holders, piece, now), strict=True):
            end = min(start + blocks * block, piece.length)
            size = block * _blocks_per_read(queue, blocks, block)
            for at in range(start, end, size):
                queue.push(piece.part(at, min(size, end - at)))
            start = end


def _blocks_per_read(queue: DriveQueue, blocks: int, block: int) -> int:
    """Cuts a drive's share into even parts."""
    most_bytes = min(MAX_PIECE, queue.bytes_per_s * PIECE_SECONDS or MAX_PIECE)
    most_blocks = max(1, int(most_bytes) // block)
    return ceil_div(blocks, ceil_div(blocks, most_blocks)) if blocks else 1


def _stripe(holders: Sequence[DriveQueue], piece: Piece, now: float) -> list[int]:
    """How many of the piece's blocks each drive reads: each block goes where it would finish soonest."""
    blocks, block = ceil_div(piece.length, piece.block), min(piece.block, piece.length)
    if len(holders) == 1:
        return [blocks]
    shares = [0] * len(holders)
    if holders[0].drive.weight:
        costs = [block / (queue.drive.weight or 1) for queue in holders]
        # A drive that was away, or lacks some shards, may catch up by only so much.
        floor = max(queue.weighted_bytes for queue in holders) - 256 * max(costs)
        finish = [max(queue.weighted_bytes, floor) for queue in holders]
    else:
        speeds = [queue.bytes_per_s or max(other.bytes_per_s for other in holders) or 1 for queue in holders]
        costs = [block / speed for speed in speeds]
        finish = [
            -cost if queue.needs_measuring(now) else queue.backlog(piece.fetch.priority) / speed
            for queue, speed, cost in zip(holders, speeds, costs, strict=True)
        ]
    for _ in range(blocks):
        best = min(range(len(holders)), key=lambda i: finish[i] + costs[i])
        shares[best] += 1
        finish[best] = max(finish[best], 0) + costs[best]
    if holders[0].drive.weight:
        for queue, weighted_bytes in zip(holders, finish, strict=True):
            queue.weighted_bytes = weighted_bytes
    return shares
