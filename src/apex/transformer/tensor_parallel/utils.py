"""Cutting tensors and vocabularies into equal pieces."""

from torch import Tensor

from apex.transformer._checks import share_of


def split_tensor_along_last_dim(
    tensor: Tensor, num_partitions: int, contiguous_split_chunks: bool = False
) -> tuple[Tensor, ...]:
    """Equal pieces: views, or with `contiguous_split_chunks` contiguous tensors."""
    length = share_of("the last dimension", tensor.size(-1), num_partitions, "num_partitions")
    pieces = tensor.split([length] * num_partitions, -1)
    return tuple(piece.contiguous() for piece in pieces) if contiguous_split_chunks else pieces


class VocabUtility:
    """Both methods give the first id of a rank's share of the vocabulary, and the one after its last."""

    @staticmethod
    def vocab_range_from_per_partition_vocab_size(
        per_partition_vocab_size: int, rank: int, world_size: int
    ) -> tuple[int, int]:
        """The first id of `rank`'s share, and one past its last."""
        return rank * per_partition_vocab_size, (rank + 1) * per_partition_vocab_size

    @staticmethod
    def vocab_range_from_global_vocab_size(global_vocab_size: int, rank: int, world_size: int) -> tuple[int, int]:
        """The same range, from a vocabulary that `world_size` divides."""
        size = share_of("the vocabulary size", global_vocab_size, world_size)
        return VocabUtility.vocab_range_from_per_partition_vocab_size(size, rank, world_size)
