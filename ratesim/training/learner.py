"""All that a training changes: the network's parameters, other modules, and the optimiser."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from ratesim.errors import RatesimError
from ratesim.training.module import NetworkModule


def read_modules(given: Any) -> nn.ModuleList:
    listed = given.values() if isinstance(given, Mapping) else given
    if isinstance(listed, nn.Module | Tensor) or not isinstance(listed, Iterable):
        listed = [] if listed is None else [listed]
    modules = nn.ModuleList()
    for member in listed:
        if not isinstance(member, nn.Module | nn.Parameter):
            raise RatesimError(
                f"modules= takes torch modules and torch.nn.Parameters, not {member!r:.80}."
            )
        modules.append(member if isinstance(member, nn.Module) else nn.ParameterList([member]))
    if any(map(nn.parameter.is_lazy, modules.parameters())):
        raise RatesimError("A module in modules= is lazy. Call it once, so that it has its shapes.")
    return modules


class Learner:
    """The optimiser sees each of the network's values divided by its entry in `scales`."""

    def __init__(
        self,
        module: NetworkModule,
        others: nn.ModuleList,
        scales: Mapping[Tensor, float],
        optimizer: Callable[..., Any] | None,
        lr: float,
    ) -> None:
        self.others = others
        self.parameters = dict(module.named_parameters()) | _named(others.named_parameters())
        self._trained = [p for p in self.parameters.values() if p.requires_grad]
        if not self._trained:
            raise RatesimError(
                "Nothing in the network is trainable. Give Synapses trainable=True, or a "
                "Population trainable=['tau'], or pass a readout in modules=."
            )
        self._scales = [(parameter, scale) for parameter, scale in scales.items() if scale != 1]
        self._is_fused = optimizer is None and all(
            p.device.type in ("cpu", "cuda") and p.is_floating_point() for p in self._trained
        )
        self.optimizer = (
            optimizer(list(self._trained), lr=lr)
            if optimizer
            else torch.optim.Adam(self._trained, lr, fused=self._is_fused)
        )
        self._rates = [group["lr"] for group in self.optimizer.param_groups]
        moved = {p for group in self.optimizer.param_groups for p in group["params"]}
        self._moved_scales = [pair for pair in self._scales if pair[0] in moved]
        self._adam_states: list[list[Tensor]] = []
        self._has_buffers = next(others.buffers(), None) is not None
        self.note_buffers()

    def note_buffers(self) -> None:
        """A step that is interrupted has already changed such things as running means."""
        buffers = _named(self.others.named_buffers())
        self.buffers = {name: buffer.detach().clone() for name, buffer in buffers.items()}

    def snapshot(self) -> dict[str, Tensor]:
        """The parameters and buffers as they were after the last update."""
        return {name: p.detach().clone() for name, p in self.parameters.items()} | self.buffers

    def load(self, values: Mapping[str, Tensor]) -> None:
        for name, tensor in (self.parameters | _named(self.others.named_buffers())).items():
            tensor.data.copy_(values[name])
        self.note_buffers()

    @contextmanager
    def in_mode(self, training: bool) -> Iterator[None]:
        """A part that the user has put in evaluation mode, such as a frozen norm, stays in it."""
        modes = {module: module.training for module in self.others.modules()}
        for module in self.others:
            if not (training and module.training):
                module.train(training)
        try:
            yield
        finally:
            for module, mode in modes.items():
                module.training = mode

    def scale_rate(self, factor: float) -> None:
        for group, rate in zip(self.optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate * factor

    def forget_gradients(self) -> None:
        for parameter in self._trained:
            parameter.grad = None

    def finish_gradients(self, clip: float | None) -> bool:
        """Put the gradients in the optimiser's terms, and clip them. False if one is not finite."""
        for parameter, scale in self._scales:
            if parameter.grad is not None:
                parameter.grad = parameter.grad * scale
        gradients = [g for p in self._trained if (g := p.grad) is not None]
        if not gradients:
            return True
        if clip is None:
            return math.isfinite(sum(torch.stack([g.sum().real for g in gradients]).tolist()))
        norms = torch.stack([torch.linalg.vector_norm(g) for g in gradients])
        norm = math.hypot(*norms.tolist())
        if math.isinf(norm):  # perhaps only its square is
            norm = math.hypot(*(float(g.cpu().double().norm()) for g in gradients))
        if norm + 1e-6 > clip:
            factor = norms.new_full((), clip / (norm + 1e-6))
            for gradient in gradients:
                gradient.mul_(factor)
        return math.isfinite(norm)

    def update(self) -> None:
        for parameter, scale in self._moved_scales:
            parameter.data.div_(scale)
        if not (self._is_fused and self._step_adam()):
            self.optimizer.step()
        for parameter, scale in self._moved_scales:
            parameter.data.mul_(scale)
        if self._has_buffers:
            self.note_buffers()

    def _step_adam(self) -> bool:
        """The default optimiser's step, without bookkeeping that costs more than a small update."""
        gradients: list[Any] = [p.grad for p in self._trained]
        if any(gradient is None for gradient in gradients):
            return False
        if not self._adam_states:
            states = [self.optimizer.state.get(p, {}) for p in self._trained]
            if not all(states):
                return False
            self._adam_states = [[s[k] for s in states] for k in ("exp_avg", "exp_avg_sq", "step")]
        (means, squares, steps), group = self._adam_states, self.optimizer.param_groups[0]
        with torch.no_grad():
            adam(
                self._trained, gradients, means, squares, [], steps, fused=True, amsgrad=False,
                beta1=group["betas"][0], beta2=group["betas"][1], lr=group["lr"], weight_decay=0,
                eps=group["eps"], maximize=False,
            )  # fmt: skip
        return True

    def check_all_are_trained(self, loss: Tensor) -> None:
        known, seen, waiting = set(self.parameters.values()), set(), [loss.grad_fn]
        while waiting:
            if (node := waiting.pop()) is None or node in seen:
                continue
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            leaf = getattr(node, "variable", None)
            if isinstance(leaf, nn.Parameter) and leaf not in known:
                raise RatesimError(
                    f"The loss depends on a torch parameter of shape {tuple(leaf.shape)} that "
                    "would not be trained. Pass it or its module in modules=, or freeze it with "
                    ".requires_grad_(False)."
                )


def _named(tensors: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    return {f"modules:{name.replace('.', ':')}": tensor for name, tensor in tensors}
