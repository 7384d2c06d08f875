"""From a graph and the user's options to a `Plan`: by search, or by checking and costing a saved one."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass, replace

import solver
from autoplan.errors import DoesNotFitError, InputError
from autoplan.graph import Graph, Node
from autoplan.layout_text import format_layout
from autoplan.options import Options
from autoplan.overlap import program_order, usual_lookahead
from autoplan.plan import Estimate, Mesh, Plan, Settings, SolverReport
from autoplan.schedule import Sharding
from autoplan.search import saved
from autoplan.search.costs import Machine, Optimizer
from autoplan.search.estimate import collectives, estimate, replicated_ops
from autoplan.search.optimize import GRACE, Limits, Outcome, least_compute, least_state, optimize
from autoplan.search.recipes import RECIPES, follow_recipe
from autoplan.search.space import Analysis, Demands, Space
from cost_models import Cluster, axis_groups, format_bytes

_OPTIMIZERS = {"adamw": Optimizer(copies=2, passes=16), "sgd": Optimizer(), "none": Optimizer(steps=False)}
# Up to this many nodes, `gap=0` also gives each repeated block its own variables.
LARGEST_UNFOLDED = 1000


@dataclass(frozen=True)
class Target:
    """The devices that a plan is for."""

    cluster: Cluster
    mesh: Mesh
    # The global ranks of the mesh in row-major order, if they are not simply 0, 1, 2 and so on.
    ranks: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Planner:
    analysis: Analysis
    target: Target
    options: Options
    # What pins, or an earlier plan, have settled.
    settled: Demands

    @property
    def graph(self) -> Graph:
        return self.analysis.graph

    @property
    def limit(self) -> int | None:
        return self.options.memory or self.target.cluster.usable_memory

    def search(self) -> Plan:
        plan = self.search_nearest()
        if not plan.fits:
            raise DoesNotFitError(self._explain_shortfall(plan), plan.estimate.peak_memory_bytes)
        return plan

    def search_nearest(self) -> Plan:
        """The best plan that fits or, if there is none, the smallest."""
        limits = Limits(self.limit or math.inf, time.monotonic() + self.options.time_limit, self.options.gap)
        space = self.space()
        outcome = self._fitting(space, limits)
        plan = self.plan_of(outcome.sharding, self._report(space, outcome.cost, outcome.bound, outcome.cut_short))
        if self.options.strategy != "auto" or not plan.fits:
            return plan
        # The ILP's overlap and memory are linear. Where that may have misled it, a recipe could be faster.
        floor = 0.0 if outcome.memory_was_short else outcome.bound
        for name, recipe in RECIPES.items():
            wanted = plan.estimate.step_time_s * (1 - max(limits.gap, 1e-6))
            if time.monotonic() > limits.deadline or wanted <= floor:
                break
            rival = self.space(name) if recipe.applies_to(self.target.mesh.shape) else None
            if rival and least_compute(rival) < wanted and least_state(rival) <= limits.memory:
                found = optimize(rival, limits, self._lookaheads[0], wanted)
                bound = outcome.bound if outcome.bound <= found.cost else least_compute(space)
                why = outcome.cut_short or f"the {name} recipe, which beat the ILP's optimum"
                other = self.plan_of(found.sharding, self._report(space, found.cost, bound, why))
                plan = other if other.fits and other.estimate.step_time_s < wanted else plan
        return plan

    def could_fit(self) -> bool:
        """False if weights, gradients and optimizer state alone are too much."""
        return least_state(self.space()) <= (self.limit or math.inf)

    @property
    def _lookaheads(self) -> list[int]:
        """Overlap takes memory, so it is given up before a plan is refused."""
        return [usual_lookahead(self.graph)] * self.target.cluster.collectives.overlaps + [0]

    def _fitting(self, space: Space, limits: Limits) -> Outcome:
        state, bound = least_state(space), math.inf
        for lookahead in self._lookaheads if state <= limits.memory else ():
            outcome = optimize(space, limits, lookahead)
            if outcome.fits:
                why = outcome.cut_short or "giving up overlap to fit"
                return outcome if bound >= outcome.bound else replace(outcome, bound=bound, cut_short=why)
            bound = min(bound, outcome.bound)
        # This search does not depend on the limit, so the figure in a refusal is one that does fit when asked for.
        smallest = optimize(space, Limits(max(state / 2, 1), time.monotonic() + GRACE, 0.005), 0)
        if smallest.peak <= limits.memory:
            smallest = optimize(space, limits._replace(deadline=time.monotonic() + GRACE), 0, start=smallest)
        return replace(smallest, bound=least_compute(space), cut_short="the memory limit")

    def _report(self, space: Space, cost: float, bound: float, stopped_by: str) -> SolverReport:
        gap = solver.relative_gap(cost, bound)
        is_proven = gap <= self.options.gap
        return SolverReport(
            status="optimal" if is_proven else "feasible",
            gap=gap,
            objective_s=cost,
            bound_s=min(bound, cost),
            stopped_by=None if is_proven else stopped_by,
            reductions=["repeated blocks share one strategy"] * space.is_folded,
        )

    def adopt(self, plan: Plan) -> Plan:
        """A saved plan, checked and costed again. Raises InputError, with the reason, if it does not apply."""
        if plan.mesh.shape != self.target.mesh.shape:
            raise InputError(f"it is for a mesh of {plan.mesh.shape}, not {self.target.mesh.shape}")
        for name in ("strategy", "recompute"):
            if getattr(self.options, name) not in ("auto", made := getattr(plan.settings, name)):
                raise InputError(f"it was made with {name}={made!r}")
        if plan.program.fingerprint != self.graph.fingerprint:
            raise InputError("it is for other input shapes, another mode, or another version of the model")
        sharding = saved.decode(self.graph, plan.program, plan.mesh.shape)
        saved.check(self.space(fold=False), sharding)
        adopted = self.plan_of(sharding, plan.solver)
        if adopted.parameters != plan.parameters:
            raise InputError("its parameters' layouts were edited")
        if not adopted.fits:
            raise InputError(f"it needs {format_bytes(adopted.estimate.peak_memory_bytes)}, more than the limit")
        if (adopted.cluster, adopted.settings) == (plan.cluster, plan.settings):
            return adopted
        # The proof was for other costs.
        unproven = plan.solver.model_copy(
            update={
                "status": "feasible",
                "gap": 1.0,
                "bound_s": 0.0,
                "stopped_by": "reuse of a plan made for other costs",
            }
        )
        return adopted.model_copy(update={"solver": unproven})

    def machine(self) -> Machine:
        name, shape = self.options.optimizer, self.target.mesh.shape
        optimizer = _OPTIMIZERS[name] if isinstance(name, str) else Optimizer(bytes_per_element=name)
        return Machine(
            self.target.cluster, shape, axis_groups(self.target.cluster, shape, self.target.ranks), optimizer
        )

    def space(self, strategy: str | None = None, fold: bool = True) -> Space:
        strategy, demands = strategy or self.options.strategy, replace(self.settled, recompute=self.options.recompute)
        if strategy != "auto":
            demands = follow_recipe(strategy, self.analysis, self.target.mesh.shape, demands)
        fold &= self.options.gap > 0 or len(self.graph.nodes) > LARGEST_UNFOLDED
        return Space(self.analysis, self.machine(), demands, fold)

    def plan_of(self, sharding: Sharding, report: SolverReport) -> Plan:
        machine, steps = self.machine(), program_order(self.graph, sharding)

        def layouts(nodes: list[Node]) -> dict[str, list[str]]:
            return {
                node.label: list(
                    format_layout(sharding.strategies[node].outputs[0], node.outputs[0].shape, machine.mesh)
                )
                for node in nodes
            }

        return Plan(
            mesh=self.target.mesh,
            cluster=self.target.cluster,
            settings=Settings(memory_bytes=self.limit, **self.options.model_dump(include=set(Settings.model_fields))),
            estimate=estimate(self.graph, sharding, steps, machine),
            solver=report,
            parameters=layouts(self.graph.of_kind("parameter")),
            inputs=layouts(self.graph.of_kind("input")),
            shapes={node.label: node.outputs[0].shape for node in self.graph.of_kind("parameter")},
            collectives=collectives(steps, machine),
            replicated_ops=replicated_ops(self.analysis, sharding, machine),
            program=saved.encode(self.graph, sharding),
        )

    def _explain_shortfall(self, smallest: Plan) -> str:
        found: Estimate = smallest.estimate
        what = "plan" if self.options.strategy == "auto" else f"{self.options.strategy} plan"
        lines = [
            f"No {what} fits in {format_bytes(self.limit or 0)} of memory per device. "
            f"The smallest found needs {format_bytes(found.peak_memory_bytes)}:"
        ]
        causes = sorted(found.memory_bytes.items(), key=lambda cause: -cause[1])
        lines += [f"  {cause:<22}{format_bytes(size):>12}" for cause, size in causes]
        devices = math.ceil(math.prod(self.target.mesh.shape) * found.peak_memory_bytes / (self.limit or 1))
        remedies = [f"more devices (at least {devices})", "a higher `memory`"]
        if causes[0][0] == "activations":
            remedies[1:1] = ["a smaller batch"] + ['recompute="auto"'] * (self.options.recompute != "auto")
        if self.options.pins:
            remedies.append("fewer pins")
        if self.options.strategy != "auto":
            remedies.append('strategy="auto"')
        return "\n".join([*lines, f"Use {', '.join(remedies[:-1])} or {remedies[-1]}."])
