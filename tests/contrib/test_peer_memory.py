import os
import tempfile
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from apex.contrib.peer_memory import PeerMemoryPool, _regions
from support.ranks import is_on_nccl, the_device
from support.transformer import check_on_ranks


def meet():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    dist.barrier()


def aliasing(rank):
    size = dist.get_world_size()
    torch.zeros(1, device=the_device())  # starts CUDA, which must see the true count
    with mock.patch.object(torch.cuda, "device_count", lambda: size):  # ranks that share a GPU count as one node
        pool, unused = PeerMemoryPool(1000, 256), PeerMemoryPool(256, 0)
    assert pool.peer_ranks == unused.peer_ranks == list(range(size))
    static = pool.allocate_peer_tensors([1, 3, 2, 2], torch.float16, True, False)
    dynamic = pool.allocate_peer_tensors([size], torch.int32, False, True)
    assert {tensor.device for tensor in static} == {the_device()}
    static[rank].fill_(rank + 1)
    for tensor in dynamic:
        tensor[rank] = 10 + rank
    meet()
    assert [tensor.unique().item() for tensor in static] == list(range(1, size + 1))
    pool.reset()
    assert pool.allocate_peer_tensors([size], torch.int32, False, True)[rank].tolist() == list(range(10, 10 + size))
    meet()


def nodes(rank, folder):
    os.environ["LOCAL_WORLD_SIZE"], tempfile.tempdir = "2", folder
    assert PeerMemoryPool(8, 8).peer_ranks == [rank & 2, rank & 2 | 1]
    with pytest.raises(AssertionError, match=r"rank 2 has 0.*\[2, 3\]"):
        PeerMemoryPool(8, 8, [0, 1])
    with pytest.raises(AssertionError, match=r"\(512, 0\)"):
        PeerMemoryPool(512 if rank == 3 else 256, 0)
    with mock.patch.object(_regions.HostRegion, "export", lambda self: f"{folder}/on another machine"):
        pool = PeerMemoryPool(8, 8)
    with pytest.raises(RuntimeError, match=f"rank {rank ^ 1} cannot be mapped"):
        pool.allocate_peer_tensors([1], torch.float32, False, False)
    assert pool.static_offset == 0


def test_ranks_read_and_write_each_others_memory(tmp_path):
    check_on_ranks(4, aliasing, *[(nodes, str(tmp_path))] * (not is_on_nccl()))  # the second is about files
    assert list(tmp_path.iterdir()) == []


def test_on_ranks_that_share_a_gpu(gpu):
    check_on_ranks(2, aliasing, device=gpu)


def test_pieces_are_aligned_and_may_fill_a_region():
    pool = PeerMemoryPool(300, 1)
    assert (pool.static_size, pool.dynamic_size) == (512, 256)
    (first,), (second,) = (
        pool.allocate_peer_tensors(s, torch.float32, len(s) == 4, False) for s in ([3], [2, 8, 2, 2])
    )
    (third,) = pool.allocate_peer_tensors([128], torch.float16, False, True)
    assert [tensor.data_ptr() - first.data_ptr() for tensor in (second, third)] == [256, 512]
    assert second.stride() == (32, 1, 16, 8)
    pool.reset()
    with pytest.raises(AssertionError, match="static region has 0 of 512"):
        pool.allocate_peer_tensors([1], torch.int32, False, False)
    with pytest.raises(ValueError, match="4 sizes"):
        pool.allocate_peer_tensors([1], torch.int32, True, True)
    with pytest.raises(AssertionError, match="world has 1"):
        PeerMemoryPool(1, 1, [0, 1])
