"""The `Network`: a model, and everything that can be done with one."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import xarray as xr

from ratesim.backends import check_dtype
from ratesim.description.clock import Clock
from ratesim.description.model import Model
from ratesim.description.population import Population
from ratesim.description.signs import ask_for_effect
from ratesim.description.synapses import Synapses
from ratesim.display.latex import as_latex
from ratesim.display.summary import as_html, as_text, evaluation_order
from ratesim.errors import RatesimError
from ratesim.running.bind import Binding
from ratesim.running.inputs import with_times
from ratesim.running.options import Options
from ratesim.running.settle import settle
from ratesim.running.simulator import Simulator
from ratesim.running.start import take_state
from ratesim.running.streaming import check_target, run_to_file
from ratesim.running.tape import run_in_memory
from ratesim.storage import networks
from ratesim.storage.files import PathLike, as_path, check_netcdf_name
from ratesim.storage.format1 import as_begun
from ratesim.storage.netcdf import reading, write_tree

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from ratesim.training.module import NetworkModule
    from ratesim.training.vector_field import VectorField


class Network(Model):
    """Populations and synapses that advance together.

    Names, units and the order of evaluation are checked here. The network holds the objects
    themselves, so a value set on one later applies to the next run.

    Parameters
    ----------
    *objects
        Populations and synapses.
    dt
        The step: a time, or a plain number for a model without units.
    method
        "euler", "heun", "rk4" or "exponential_euler". By default ratesim chooses one, and a run
        raises an error if `dt` is so long that it visibly changes the dynamics.
    seed
        Fixes random wiring and noise.

    Examples
    --------
    >>> import ratesim as rs
    >>> cell = rs.Population(1, "dr/dt = (1 - r) / (10*ms)", name="E")
    >>> rec = rs.Network(cell, dt=1 * rs.ms).run(3 * rs.ms)
    >>> rec["E"].r.values.ravel()
    array([0.  , 0.1 , 0.19])
    """

    def __init__(
        self, *objects: Population | Synapses, dt: Any, method: str | None = None, seed: int = 0
    ) -> None:
        super().__init__(objects, dt, method, seed)
        self._order = evaluation_order(Binding(self, 1, Options()).program.system)

    def run(
        self,
        duration: Any,
        *,
        inputs: Mapping[str, Any] | None = None,
        trials: int | Sequence[int] | None = None,
        seed: int | None = None,
        shared_noise: str | Sequence[str] | None = None,
        record: Iterable[str] | None = None,
        every: Any = None,
        average: bool = False,
        backend: str = "numba",
        device: Any = None,
        dtype: Any = "float64",
        compile: bool | None = None,
        plastic: bool = True,
        start: xr.DataTree | None = None,
        to: PathLike | None = None,
        overwrite: bool = False,
        resume: bool = False,
        checkpoint_seconds: float = 10.0,
        strict: bool = True,
        progress: bool = True,
    ) -> xr.DataTree:
        """Simulate, and return one dataset for each object. The network is not changed.

        Parameters
        ----------
        duration
            A whole number of steps, in time.
        inputs
            Maps "object.name" to a number, an array of the object's shape, or a DataArray. `trial`,
            and any other dimension with a coordinate, is a batch dimension; `time` is time.
            "synapses.delay" replaces a delay.
        trials
            Repeats the run along `trial`, each time with other noise. A count, or the trials'
            numbers, as in ``range(100, 200)``.
        seed
            Changes the noise, and not the wiring.
        shared_noise
            The batch dimensions along which all elements get the same noise. By default those of
            lesions, weights and one-number parameters.
        record
            Objects and variables, as in ``["E.r", "I_to_E"]``. By default all, but not weights.
        every
            The time between samples. By default one step.
        average
            Whether a sample is the mean over the steps from its time to the next sample's.
        backend, device, dtype
            "numba", "torch" or "numpy"; a torch device; "float64" or "float32".
        compile
            On a GPU, steps run in a fused kernel where they fit. True asks for `torch.compile`
            elsewhere on torch, and False for neither.
        plastic
            False freezes the weights.
        start
            A recording, to go on exactly where it ended. A value in `inputs` wins over its state.
        to
            A netCDF4 file to stream to. The result is then that file, opened lazily.
        overwrite, resume
            What to do if that file exists: replace it, or go on from its last checkpoint.
        checkpoint_seconds
            The wall time between checkpoints, which is the most that a kill can lose.
        strict
            Whether a state that reaches NaN or infinity raises a `DivergenceError`.
        progress
            Whether a run that takes seconds shows a bar.
        """
        options = Options(
            inputs, trials, seed, shared_noise, record, every, start, plastic, backend, device,
            dtype, compile, strict, progress, average=average,
        )  # fmt: skip
        count = self.clock.count(duration, "The duration")
        if to is None:
            if resume:
                raise RatesimError("resume=True goes on with a file, so it needs to=.")
            return run_in_memory(Binding(self, count, options))
        check_target(path := as_path(to), overwrite, resume, checkpoint_seconds)
        binding = Binding(as_begun(self, path) if resume else self, count, options)
        return run_to_file(binding, path, overwrite, resume, checkpoint_seconds)

    def simulator(
        self,
        *,
        inputs: Mapping[str, Any] | None = None,
        trials: int | Sequence[int] | None = None,
        seed: int | None = None,
        shared_noise: str | Sequence[str] | None = None,
        record: Iterable[str] | None = (),
        every: Any = None,
        average: bool = False,
        backend: str = "numba",
        device: Any = None,
        dtype: Any = "float64",
        compile: bool | None = None,
        plastic: bool = True,
        start: xr.DataTree | None = None,
        strict: bool = True,
        progress: bool = True,
    ) -> Simulator:
        """A running copy of the network, to step by hand, read and write: for closed loops.

        The arguments are those of `run`, but by default nothing is recorded.

        Examples
        --------
        >>> import ratesim as rs
        >>> cell = rs.Population(1, "dr/dt = drive - r \\n drive : 1", name="E")
        >>> sim = rs.Network(cell, dt=0.5).simulator()
        >>> for _ in range(2):
        ...     sim["E.drive"] = 1 - sim["E.r"]
        ...     sim.step()
        >>> sim.t, sim["E.r"]
        (1.0, array([0.5]))
        """
        options = Options(
            inputs, trials, seed, shared_noise, record, every, start, plastic, backend, device,
            dtype, compile, strict, progress, average=average,
        )  # fmt: skip
        return Simulator(Binding(Model.copy(self), None, options))

    def settle(
        self,
        *,
        inputs: Mapping[str, Any] | None = None,
        tol: Any,
        max_steps: int,
        residual: str | Sequence[str] | None = None,
        strict: bool = True,
        check_every: int = 10,
        record: Iterable[str] = (),
        start: xr.DataTree | None = None,
        plastic: bool = True,
        backend: str = "numba",
        device: Any = None,
        dtype: Any = "float64",
        compile: bool | None = None,
        progress: bool = True,
    ) -> xr.DataTree:
        """Run each batch element to a steady state, and return the final datasets.

        The root of the result holds `converged`, `steps` and `residual` for each element, and the
        first two also label every dataset. Other arguments are those of `run`.

        Parameters
        ----------
        tol
            An element has converged when no unit's residual is larger in magnitude.
        max_steps
            An element that takes more has not converged.
        residual
            The variable or variables that state the model's own criterion. By default it is each
            state's rate of change (per second, if time has a unit), and each remembered or delayed
            variable's change.
        strict
            Whether an element that does not converge raises.
        check_every
            The steps between checks.
        record
            What to return beside the variables, such as ``["I_to_E"]`` for its `exc` and `inh`.
        """
        options = Options(
            inputs, record=record, start=start, plastic=plastic, backend=backend, device=device,
            dtype=dtype, compile=compile, strict=strict, progress=progress,
        )  # fmt: skip
        return settle(self, options, tol, max_steps, residual, check_every)

    def copy(self, *, dt: Any = None, method: str | None = None) -> Self:
        """A network whose objects can be changed without changing these.

        It may have another step or method. Its weights, lesions and values stay the same.
        """
        twin = super().copy()
        if dt is not None:
            twin.clock, twin._answers = Clock.from_dt(dt), {}
            twin._map_interventions(lambda array: with_times(array, self.clock))
        if method is not None:
            twin.method = method
        if dt is not None or method is not None:
            Binding(twin, None, Options())  # which checks them
        return twin

    def effect(self, name: str, inputs: Mapping[str, Any] | None = None) -> int:
        """+1 or -1: the sign of the first change that a variable makes in its cell's output.

        `name` is a projection, for the variable that it sums into, or "population.variable". It
        is judged with the network's values and any `inputs`. If it has no one sign, this raises.
        """
        signs = self.signs() if inputs is None else Binding(self, None, Options(inputs)).signs
        if not isinstance(name, str) or "." not in name:
            if not isinstance(self[name], Synapses):
                raise RatesimError(f"'{name}' is a population. Name a variable, as '{name}.drive'.")
            if (effect := signs.effect(self[name])) is None:
                raise ask_for_effect(self[name])
            return effect
        owner, variable = self.find(name)
        if not isinstance(owner, Population):
            raise RatesimError(f"'{name}' must be a variable of a population.")
        if (effect := signs.effect_of(owner.name, variable)) is None:
            raise RatesimError(f"'{name}' has no one effect on the output of '{owner.name}'.")
        return effect

    def with_state(self, recording: xr.DataTree) -> Self:
        """A new network whose initial state and plastic weights are a recording's final ones.

        Its runs begin at t = 0, with fresh noise. To keep the clock and the delayed signals too,
        use ``start=``.
        """
        twin = self.copy()
        take_state(twin, recording)
        return twin

    def to_torch(
        self,
        dtype: Any = "float64",
        device: Any = None,
        *,
        backend: str | None = None,
        compile: bool | None = None,
    ) -> "NetworkModule":
        """A `torch.nn.Module` whose parameters are the trainable weights and parameters.

        On a CPU it runs compiled, forwards and backwards. ``backend="torch"`` is the interpreter.
        `compile` is that of `run`.
        """
        from ratesim.training.module import NetworkModule

        return NetworkModule(self, check_dtype(dtype), device, compile, backend)

    def vector_field(
        self,
        inputs: Mapping[str, Any] | None = None,
        parameters: Sequence[str] = (),
        *,
        ignore_delays: bool = False,
    ) -> "VectorField":
        """The dynamics as a differentiable function of one flat state, with no noise or plasticity.

        `inputs` are constant, and `parameters` names the values that each call may change.
        """
        from ratesim.training.vector_field import VectorField

        return VectorField(self, inputs or {}, parameters, ignore_delays)

    def summary(self) -> str:
        """Each object with its equations and values, and the order of a step. Also the `repr`."""
        return as_text(self, self._order)

    __repr__ = summary

    def _repr_html_(self) -> str:
        return as_html(self, self._order)

    def latex(self) -> str:
        """The equations as a LaTeX `aligned` block, which a notebook shows typeset."""
        return as_latex(self)

    def diagram(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the populations, and each projection with its true sign. Returns the axes."""
        from ratesim.display.diagram import draw

        return draw(self, ax)

    def source(
        self,
        *,
        inputs: Mapping[str, Any] | None = None,
        record: Iterable[str] | None = None,
        dtype: Any = "float64",
        plastic: bool = True,
    ) -> str:
        """The code that the numba backend compiles for a run with these arguments."""
        from ratesim.backends.cpu.runtime.engine import kernel_and_constants

        options = Options(inputs, record=record, dtype=dtype, plastic=plastic)
        binding = Binding(self, None, options)
        return kernel_and_constants(binding.plan, binding.values, binding.dtype)[0].source

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the network, with its weights and lesions, to a netCDF4 file for `ratesim.load`."""
        check_netcdf_name(as_path(path))
        write_tree(networks.to_tree(self), path, overwrite)


def load(path: PathLike) -> Network:
    """Read a network that `Network.save` wrote. Nothing in the file is run."""
    with reading(path, "network") as tree:
        objects, options = networks.from_tree(tree)
        network = Network(*objects, **options)
        network.noise_seed = int(tree.attrs.get("noise_seed", network.seed))
        networks.restore_dales_law(network, tree)
        for name, mask in networks.stored_lesions(tree):
            network = network.lesion(name, mask)
        for key, value, mask in networks.stored_clamps(tree):
            network = network.clamp(key, value, mask)
    return network
