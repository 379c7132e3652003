"""The collective operations among the ranks of one trial."""

import contextlib
import datetime
import os
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from trialog._engine.ranks.interfaces import NODE_ADDRESS, choose_interface

T = TypeVar("T")
Waiting = Callable[[], contextlib.AbstractContextManager[None]]

_NO_TIMEOUT = datetime.timedelta(days=20)  # The coordinator decides what is a hang.
_VOTE_SECONDS = 0.05
_LONGEST_STRIDE = 64
_BUCKET_BYTES = 32 << 20
# From this size up, a separate all-reduce is cheaper than copying a gradient into a bucket and
# back.
_UNBUCKETED_BYTES = 2 << 20


class Ranks:
    """The collectives among a trial's ranks. This base class implements them for a single rank."""

    rank = local_rank = cross_rank = 0
    size = local_size = cross_size = 1

    def allgather(self, value: T) -> list[T]:
        """Every rank's value, in order of rank. All ranks must call this."""
        return [value]

    def broadcast(self, value: T) -> T:
        """Rank 0's value. All ranks must call this."""
        return value

    def any_rank(self, flags: list[bool]) -> list[bool]:
        """For each flag, whether it is set on any rank. All ranks must call this."""
        return flags

    def vote_at_next_batch(self) -> None:
        """Make the next `agree_to_suspend` hold a vote, even if none is due."""
        self._next_vote = 0

    def agree_to_suspend(self, batch_idx: int, wish: bool, urgent: bool) -> bool:
        """Whether to suspend before this batch, which rank 0's `wish` decides for all ranks.

        With `urgent`, the ranks vote again at the very next batch.
        """
        return wish

    def copy_from_rank_0(self, tensors: Sequence[torch.Tensor]) -> None:
        """Overwrite the tensors with rank 0's values. All ranks must call this."""

    def average_gradients(self, parameters: Sequence[torch.Tensor], sparse: set[int]) -> None:
        """Average the gradients over the ranks. `sparse` holds the ids of sparse embeddings."""


def rendezvous_store(rank: int, size: int, file: str, address: str | None) -> Any:
    """The store through which ranks meet: a file, or a socket of rank 0's at `address`."""
    stores: Any = dist
    if address is None:
        return stores.FileStore(file, size)
    host, _, port = address.rpartition(":")
    # Left to itself, torch would listen on every interface.
    listening = None if rank else socket.create_server((host, int(port))).detach()
    return stores.TCPStore(
        host, int(port), size, rank == 0, _NO_TIMEOUT, master_listen_fd=listening
    )


class ProcessGroupRanks(Ranks):
    """Ranks on `torch.distributed`: gloo, and NCCL where each has a GPU of its own."""

    def __init__(
        self, rank: int, size: int, store: Callable[[], Any], device: torch.device, waiting: Waiting
    ) -> None:
        """Join the process group. `waiting` is entered whenever this rank waits for the others."""
        self.rank, self.size, self._waiting = rank, size, waiting
        with waiting():
            self._join(store(), device)
        self._next_vote = 0
        self._stride = 1
        self._voted_at = 0.0

    def _join(self, store: Any, device: torch.device) -> None:
        rank, size = self.rank, self.size
        store.set_timeout(_NO_TIMEOUT)
        machine = f"{socket.gethostname()}/{os.environ.get(NODE_ADDRESS, '')}"
        store.set(f"place {rank}", f"{machine} {os.environ['CUDA_VISIBLE_DEVICES']}")
        places = [store.get(f"place {each}") for each in range(size)]
        hosts = [place.partition(b" ")[0] for place in places]
        self.local_rank, self.local_size = hosts[:rank].count(hosts[rank]), hosts.count(hosts[rank])
        self.cross_rank = list(dict.fromkeys(hosts)).index(hosts[rank])
        self.cross_size = len(set(hosts))
        choose_interface(self.cross_size)
        own_gpus = device.type == "cuda" and len(set(places)) == size
        backend = "cpu:gloo,cuda:nccl" if own_gpus else "gloo"
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=size, timeout=_NO_TIMEOUT
        )
        world: Any = dist.group.WORLD
        kinds = ("cpu", "cuda") if own_gpus else ("cpu",)
        self._backends = [world._get_backend(torch.device(kind)) for kind in kinds]

    def allgather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        with self._waiting():
            dist.all_gather_object(values, value)
        return values

    def broadcast(self, value: T) -> T:
        values = [value]
        with self._waiting():
            dist.broadcast_object_list(values, 0)
        return values[0]

    def count_collectives(self) -> int:
        """How many collectives this rank has begun, including the trial's own. Thread-safe."""
        return sum(backend._get_sequence_number_for_group() for backend in self._backends)

    def any_rank(self, flags: list[bool]) -> list[bool]:
        votes = torch.tensor(flags, dtype=torch.uint8)
        with self._waiting():
            dist.all_reduce(votes, dist.ReduceOp.MAX)
        return votes.bool().tolist()

    def agree_to_suspend(self, batch_idx: int, wish: bool, urgent: bool) -> bool:
        """Rank 0 decides, and also sets the batch of the next vote, so fast batches vote rarely."""
        if batch_idx < self._next_vote:
            return False
        now = time.monotonic()
        pace = max(now - self._voted_at, 1e-6) / self._stride
        stride = 1 if urgent else min(int(_VOTE_SECONDS / pace), 2 * self._stride, _LONGEST_STRIDE)
        ballot = torch.tensor([wish, max(stride, 1)])
        with self._waiting():
            dist.broadcast(ballot, 0)
        suspend, self._stride = ballot.tolist()
        self._next_vote, self._voted_at = batch_idx + self._stride, now
        return bool(suspend)

    @torch.no_grad()
    def copy_from_rank_0(self, tensors: Sequence[torch.Tensor]) -> None:
        for bucket in _buckets(tensors, by_dtype=False):
            # The widest dtypes go first, so that each tensor is aligned to its element size.
            bucket.sort(key=torch.Tensor.element_size, reverse=True)
            flat = torch.cat([each.contiguous().view(-1).view(torch.uint8) for each in bucket])
            with self._waiting():
                dist.broadcast(flat, 0)
            if self.rank:
                parts = flat.split_with_sizes([each.nbytes for each in bucket])
                for tensor, part in zip(bucket, parts, strict=True):
                    tensor.data.copy_(part.view(tensor.dtype).view(tensor.shape))

    @torch.no_grad()
    def average_gradients(self, parameters: Sequence[torch.Tensor], sparse: set[int]) -> None:
        """Average in buckets that depend only on the parameters, so a restore sums in one order."""
        for bucket in _buckets([each for each in parameters if id(each) not in sparse]):
            self._average_dense(bucket)
        if embeddings := [each for each in parameters if id(each) in sparse]:
            self._average_sparse(embeddings)

    def _average_dense(self, bucket: list[torch.Tensor]) -> None:
        """Average one bucket of gradients as dense tensors.

        Two flags travel with each gradient: whether any rank has one, and whether it was sparse.
        """
        grads: list[Any] = [each.grad for each in bucket]
        irregular = [i for i, grad in enumerate(grads) if grad is None or grad.is_sparse]
        flags = bucket[0].new_zeros(2, len(bucket))
        flags[0] = 1
        for i in irregular:
            flags[:, i] = grads[i] is not None
            grads[i] = torch.zeros_like(bucket[i]) if grads[i] is None else grads[i].to_dense()
        self._average([*(grad for grad in grads if grad.nbytes < _UNBUCKETED_BYTES), flags])
        for grad in grads:
            if grad.nbytes >= _UNBUCKETED_BYTES:
                self._average([grad])
        for i in irregular:
            used, is_sparse = flags[:, i].tolist()
            if used:  # A parameter that no rank used keeps no gradient, as on a single rank.
                bucket[i].grad = grads[i].to_sparse(1) if is_sparse else grads[i]

    def _average(self, tensors: list[torch.Tensor]) -> None:
        flat = torch._utils._flatten_dense_tensors(tensors)
        with self._waiting():
            dist.all_reduce(flat.div_(self.size))
        # Flattening a single tensor usually gives a view, which needs no copy back.
        if flat.data_ptr() != tensors[0].data_ptr():
            torch._foreach_copy_(tensors, torch._utils._unflatten_dense_tensors(flat, tensors))

    def _average_sparse(self, parameters: list[torch.Tensor]) -> None:
        grads = (each.grad for each in parameters)
        own = [g if g is None else (g.coalesce() if g.is_sparse else g).cpu() for g in grads]
        for parameter, *by_rank in zip(parameters, *self.allgather(own), strict=True):
            # An embedding that is tied to a dense layer may have a dense gradient, which torch
            # needs on the left of the addition.
            if found := sorted((g for g in by_rank if g is not None), key=lambda g: g.is_sparse):
                parameter.grad = (sum(found[1:], found[0]) / self.size).to(parameter.device)


def _buckets(
    tensors: Sequence[torch.Tensor], by_dtype: bool = True
) -> Iterator[list[torch.Tensor]]:
    """Group tensors by device, and optionally by dtype, into lists of about `_BUCKET_BYTES`."""
    filling: dict[object, tuple[list[torch.Tensor], int]] = {}
    for tensor in tensors:
        key = tensor.device, by_dtype and tensor.dtype
        bucket, size = filling.pop(key, ([], 0))
        bucket.append(tensor)
        if (size := size + tensor.nbytes) >= _BUCKET_BYTES:
            yield bucket
        else:
            filling[key] = bucket, size
    yield from (bucket for bucket, _ in filling.values())
