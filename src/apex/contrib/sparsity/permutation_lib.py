"""Reorders a model's channels so that 2:4 pruning keeps more magnitude, wherever that leaves its function unchanged."""

import json
import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor, nn

from apex._runtime.torch_private.modules import unwrapped
from apex.contrib.sparsity._optimizer_view import Holdings, OptimizerView
from apex.contrib.sparsity._permuting import Search, find_orders, reorder, searches_for
from apex.contrib.sparsity.permutation_search_kernels._strategies import Seed

GRAPH_FILE = "model_permutation_graph.json"

# (module name, module, parameter name, parameter, mask, stored values or None)
SparseParameter = tuple[str, nn.Module, str, Tensor, Tensor, Tensor | None]


class Permutation:
    """Reorders channels so that 2:4 pruning keeps more magnitude, and the model computes what it did before.

    It has only class methods on process-wide state, like `ASP`, which calls it from `compute_sparse_masks`.
    """

    _sparse_parameters: ClassVar[Callable[[], Sequence[SparseParameter]] | None] = None
    _optimizer = OptimizerView(None)
    _input_ranks: ClassVar[Sequence[int | None]] = ()
    _verbosity = 0
    _is_allowed: ClassVar[bool | None] = None  # None leaves that to init_model_for_pruning
    _graph_file: ClassVar[Path | None] = None
    _stats: ClassVar[tuple[list[str], list[str], list[str]]] = ([], [], [])

    @classmethod
    def set_identical_seed(cls, identical_seed: int = 1) -> None:
        """Seed the search's own generator. No other is touched."""
        Seed.value = int(identical_seed)

    @classmethod
    def set_tcpstore_port(cls, tcpstore_port: int) -> None:
        """Has no effect: ranks share their results through the process group that they already have."""

    @classmethod
    def set_permutation_saving_params(
        cls, allow_permutation: bool = False, save_permutation_graph: bool = False, permutation_output_dir: str = "."
    ) -> None:
        """Set whether channels may be permuted, and whether and where the graph is saved as JSON."""
        cls._is_allowed = allow_permutation
        cls._graph_file = Path(permutation_output_dir, GRAPH_FILE) if save_permutation_graph else None

    @classmethod
    def set_permutation_params_from_asp(
        cls, model: nn.Module, sparse_parameters: Sequence[SparseParameter], all_parameters: Any, verbosity: int
    ) -> None:
        """Name the tensors that will be pruned. All others are read from the model, so `all_parameters` is not used."""
        entries = list(sparse_parameters)
        if any(len(entry) != 6 for entry in entries):
            raise ValueError(
                "each of sparse_parameters must be (module name, module, name, parameter, mask, stored values)."
            )
        cls._sparse_parameters, cls._verbosity = lambda: entries, verbosity

    @classmethod
    def permute_model(
        cls,
        model: nn.Module,
        dump_fx_graph: bool = False,
        save_dumped_fx_graph: str | os.PathLike[str] = f"./{GRAPH_FILE}",
    ) -> bool:
        """Permute without pruning. Returns whether the model could be analysed; if not, it only warns."""
        with cls._optimizer.editing() as holdings:
            return cls._permute(model, holdings, Path(save_dumped_fx_graph) if dump_fx_graph else cls._graph_file)

    @classmethod
    def get_permutation_stats(cls) -> tuple[list[str], list[str], list[str]]:
        """Of the last permutation: the modules permuted along C, those along K, and the pruned ones not along C."""
        along_c, along_k, missed = cls._stats
        return list(along_c), list(along_k), list(missed)

    @classmethod
    def _permute(cls, model: nn.Module, holdings: Holdings, graph_file: Path | None) -> bool:
        from apex.contrib.sparsity._analysis.analysis import Analysis, analyse  # torch.fx is slow to import
        from apex.contrib.sparsity._analysis.tracing import Untraceable

        if cls._sparse_parameters is None:
            raise AssertionError("call ASP.init_model_for_pruning or set_permutation_params_from_asp first.")
        entries, analysis, obstacle = cls._sparse_parameters(), Analysis([], []), None
        if holdings.unaligned is not None:
            obstacle = (
                f"the optimizer's {holdings.unaligned!r} is not laid out like the weights, so it cannot follow them"
            )
        elif entries:
            try:
                analysis = analyse(unwrapped(model), cls._input_ranks)
            except Untraceable as error:
                obstacle = f"torch.fx cannot trace the model ({error})"
        if obstacle is not None:
            warnings.warn(f"ASP permutes no channels, because {obstacle}. Pruning works without that.", stacklevel=3)

        names = {tensor: name for name, tensor in (*model.named_parameters(), *model.named_buffers())}
        searches = searches_for(analysis.runs, {weight for _, _, _, weight, _, _ in entries})
        orders = find_orders(model, searches, names, cls._verbosity)
        if graph_file is not None:
            _save_graph(graph_file, analysis.nodes, searches, orders, names)

        companions = {p: [holdings.masters.get(p), *state] for p, state in holdings.state.items()}
        for _, _, _, weight, mask, stored in entries:
            companions.setdefault(weight, []).extend([mask, stored])
        moved: tuple[set[Tensor], set[Tensor]] = (set(), set())  # along C, and along K
        for (run, _), order in zip(searches, orders):
            for place in run.places if order != sorted(order) else ():
                reorder(place, order, companions.get(place.tensor, ()))
                moved[place.dim != 1].add(place.tensor)

        missed = list(dict.fromkeys(name for name, _, _, weight, _, _ in entries if weight not in moved[0]))
        cls._stats = _owners(model, moved[0]), _owners(model, moved[1]), missed
        if cls._verbosity >= 2:
            hint = " example_inputs may let more of them move." if missed and not cls._input_ranks else ""
            print(f"[ASP] pruned layers whose input channels keep their order: {', '.join(missed) or 'none'}.{hint}")
        return obstacle is None

    @classmethod
    def _reset(cls) -> None:
        cls._sparse_parameters = cls._is_allowed = cls._graph_file = None
        cls._optimizer, cls._input_ranks, cls._verbosity, cls._stats = OptimizerView(None), (), 0, ([], [], [])
        cls.set_identical_seed()


def _owners(model: nn.Module, tensors: set[Tensor]) -> list[str]:
    modules = model.named_modules()
    return [name for name, own in modules if not tensors.isdisjoint((*own.parameters(False), *own.buffers(False)))]


def _save_graph(
    file: Path, nodes: Any, searches: list[Search], orders: list[list[int]], names: dict[Tensor, str]
) -> None:
    sets = [
        {"places": [{"tensor": names[t], "dim": dim, "start": start} for t, dim, start in run.places], "order": order}
        for (run, _), order in zip(searches, orders)
    ]
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps({"nodes": nodes, "sets": sets}, indent=1), encoding="utf-8")
