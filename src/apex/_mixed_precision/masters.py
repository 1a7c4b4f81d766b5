"""float32 masters of a model's parameters: the one set behind amp, the FP16_Optimizers and `master_weights=True`."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from apex._ops import scaling
from apex._ops.multi_tensor import AT_ONCE, Plan
from apex._ops.multi_tensor.shards import local_part
from apex._runtime.precision import compute_dtype
from apex._runtime.torch_private import version_of

Fingerprints = tuple[list[Any], list[Any]]

# For a master: what `follow_model` has overwritten, until the next step. Several optimizers may hold one master.
_displaced: Any = WeakIdKeyDictionary()


class Masters:
    """The model is the truth, and a master only adds low bits to it.

    A step begins with `settle`: wherever a master does not round to its parameter, it takes the parameter's value. So
    the model and the masters can be loaded in either order, and a write to the model is never undone. Fingerprints
    spare that pass for parameters that nobody has written since the last step. They miss writes through `.data`.
    """

    def __init__(self, distrusts_masters: bool = False) -> None:
        """A write to a master counts, unless it `distrusts_masters`: in the state, it may be meant for the moments."""
        self.distrusts_masters = distrusts_masters
        self.models: list[Tensor] = []
        self.masters: list[Tensor] = []
        # By the id of the master, since a tensor hashes in Python.
        self._model_of: dict[int, Tensor] = {}
        self._unstepped: set[int] = set()  # new or loaded: for these, writes that leave no fingerprint count too
        self._seen: Fingerprints = ([], [])

    def track(self, models: list[Tensor], masters: list[Tensor]) -> None:
        """Hold these pairs from now on, and let go of all others."""
        if are_same(models, self.models) and are_same(masters, self.masters):
            return
        before = {(id(p), id(master)): marks for p, master, *marks in zip(self.models, self.masters, *self._seen)}
        self.models, self.masters = models, masters
        self._seen, stepped = self._fingerprints(), set()
        for index, (p, master) in enumerate(zip(models, masters)):
            if marks := before.get((id(p), id(master))):
                self._seen[0][index], self._seen[1][index] = marks
                stepped.add(id(master))
        self._model_of = dict(zip(map(id, masters), models))
        self._unstepped = self._model_of.keys() - (stepped - self._unstepped)

    def models_of(self, tensors: Sequence[Tensor]) -> list[Any]:
        """The parameter behind each, or None for one that is no master."""
        return list(map(self._model_of.get, map(id, tensors)))

    def follow_model(self, closely: bool = False) -> None:
        """Show writes to the model in the masters. The next step runs as if this had not been called.

        `closely` also looks for what loaders and broadcasts have written through `.data`.
        """
        self._reconcile(self._unstepped if closely else set(), keeps_displaced=True)

    def before_backward(self) -> None:
        """Weights may be perturbed for this pass and then restored. Before a first step, room matters more."""
        if self._unstepped:
            self.settle()
        else:
            self._reconcile(self._unstepped, keeps_displaced=True)

    def settle(self) -> None:
        """Take in all writes to the model, for good."""
        self._reconcile(self._unstepped, keeps_displaced=False)
        self._drop_displaced()

    def value_of(self, master: Tensor) -> Tensor:
        """What the next step will start from, where it fits the model. This is what a checkpoint holds."""
        displaced, model = _displaced.get(master), self._model_of[id(master)]
        if displaced is None or not displaced.shape == master.shape == model.shape:
            return master.detach()
        own, plain = local_part(master), local_part(model).to(master.device)
        was_written = (own.to(plain.dtype) == plain) & (own != plain)
        local_part(value := torch.empty_like(master)).copy_(
            own.where(was_written, local_part(displaced).to(own.device))
        )
        return value

    def move_to_models(self) -> None:
        """Put each master on its parameter's device."""
        for model, master in zip(self.models, self.masters):
            if master.device != model.device and master.shape == model.shape:
                _replace_data(master, master.detach().to(model.device))

    def load(self, saved: Sequence[Tensor | None]) -> None:
        """Restore the masters from checked values. One without a value keeps the low bits that fit the model."""
        for model, master, value in zip(self.models, self.masters, saved, strict=True):
            if value is not None and value.shape == master.shape:
                master.detach().copy_(value.detach())
            else:
                _fit(master, self.value_of(master), model)
        self.note_loaded()

    def note_loaded(self) -> None:
        self._drop_displaced()
        self._unstepped = set(self._model_of)
        self._seen = [None] * len(self.models), [None] * len(self.models)

    def copy_to_model(self, plan: Plan = AT_ONCE) -> None:
        scaling.copy(self.masters, self.models, plan=plan)
        plan.then(self.note_copied)

    def note_copied(self) -> None:
        """Call after rounding the masters into the model, so that this is not taken for someone else's write."""
        self._drop_displaced()
        self._seen, self._unstepped = self._fingerprints(), set()

    def _fingerprints(self) -> Fingerprints:
        versions = map(version_of, self.models)
        if self.distrusts_masters:
            versions = map(operator.add, versions, map(version_of, self.masters))
        return list(versions), list(map(Tensor.data_ptr, self.models))

    def _drop_displaced(self) -> None:
        for master in self.masters if _displaced else ():
            _displaced.pop(master, None)

    def _reconcile(self, regardless: set[int], keeps_displaced: bool) -> None:
        now = self._fingerprints()
        if now == self._seen and not regardless:
            return
        for model, master, marks, seen in zip(self.models, self.masters, zip(*now), zip(*self._seen)):
            if marks != seen or id(master) in regardless:
                value = self.value_of(master)
                if keeps_displaced:
                    value = _displaced[master] = value.to(model.device, copy=True)
                _fit(master, value, model)
        self._seen = self._fingerprints()

    def __getstate__(self) -> dict[str, Any]:
        marks = zip(self.masters, zip(*self._fingerprints()), zip(*self._seen))
        return {
            "models": self.models,
            "masters": self.masters,
            "distrusts_masters": self.distrusts_masters,
            "_loaded": {master: _displaced[master] for master in self.masters if master in _displaced},
            "settled": [now == seen and id(master) not in self._unstepped for master, now, seen in marks],
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        Masters.__init__(self, state.get("distrusts_masters", False))
        self.track(state["models"], state["masters"])
        _displaced.update(state["_loaded"])
        for index, master in enumerate(self.masters):
            if "settled" in state and state["settled"][index]:
                self._unstepped.remove(id(master))
            else:
                self._seen[0][index] = None


def are_same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def widened(parameter: Tensor) -> Tensor:
    return parameter.detach().to(compute_dtype(parameter), copy=True)


def widened_flat(params: Sequence[Tensor]) -> Tensor:
    """The parameters end to end, each in row-major order."""
    dtype = compute_dtype(*params)
    return torch.cat([p.detach().reshape(-1).to(dtype) for p in params]) if params else torch.empty(0, dtype=dtype)


def _fit(master: Tensor, candidate: Tensor, model: Tensor) -> None:
    """Give `master` each element of `candidate` that rounds to the model's, and the model's for the others."""
    if candidate.shape != model.shape:  # the parameter's `.data` was replaced
        _replace_data(master, model.detach().to(master.dtype, copy=True))
        return
    plain, wide = local_part(model), local_part(candidate).to(model.device)
    value = wide.where(wide.to(plain.dtype) == plain, plain)
    if (master.shape, master.device) == (model.shape, model.device):
        local_part(master).copy_(value)
    else:
        _replace_data(master, torch.empty_like(model, dtype=master.dtype).copy_(value))


def _replace_data(master: Tensor, data: Tensor) -> None:
    grad = master.grad
    grad = grad.to(data.device) if grad is not None and grad.shape == data.shape else None
    master.grad, master.data = None, data
    master.grad = grad
