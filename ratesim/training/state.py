"""What one call of the torch module hands to the next."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from torch import Tensor

from ratesim.description.variables import Variable
from ratesim.errors import RatesimError
from ratesim.plan.program import Plan, Slot
from ratesim.training.tensors import shaped_output


@dataclass(frozen=True, eq=False, repr=False)
class State(Mapping[str, Tensor]):
    """The state after a call's last step. Pass it as ``state=`` to go on from there.

    ``state["E.r"]`` is a (trial, unit dims...) tensor. It also holds what `prev` and delays
    remember, and `step`, the number of steps taken.
    """

    step: int
    trials: int
    tensors: dict[Slot, Tensor]
    variables: dict[str, Variable]

    def detach(self) -> "State":
        """The same state, through which no gradient flows back."""
        return self.map(Tensor.detach)

    def map(self, change: Callable[[Tensor], Tensor]) -> "State":
        """With a function applied to each (trial, values) tensor, as to pick or move trials."""
        tensors = {s: change(x.expand(self.trials, -1)) for s, x in self.tensors.items()}
        return replace(self, tensors=tensors, trials=len(next(iter(tensors.values()), [0])))

    def check_fits(self, plan: Plan) -> None:
        """Weights may be plastic in one call and fixed in the next."""
        own, needed = (
            {s.name: s.space.size for s in slots if not s.wide and not s.name.endswith(".w")}
            for slots in (self.tensors, plan.carried)
        )
        for name, _ in sorted(own.items() ^ needed.items()):
            raise RatesimError(f"state= comes from another network: they differ in '{name}'.")

    def __getitem__(self, key: str) -> Tensor:
        flat = {slot.name: tensor for slot, tensor in self.tensors.items()}[key]
        return shaped_output(flat[:, None], self.variables[key], self.trials)[:, 0]

    def __iter__(self) -> Iterator[str]:
        return iter(self.variables)

    def __len__(self) -> int:
        return len(self.variables)

    def __repr__(self) -> str:
        return f"State(step={self.step}, trials={self.trials}, variables={list(self)})"
