"""Plans one arrangement: each kind of stage is solved by the ordinary planner, in the memory that is left for it."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from autoplan.errors import DoesNotFitError, InputError
from autoplan.graph import Node, Value
from autoplan.layout import Layout, R, Shape, Split, is_consistent, is_storable
from autoplan.layout_text import format_layout, parse_layout
from autoplan.pipeline.costs import Microstep, StepCosts, Weight, microstep, sum_dtype, weights_of
from autoplan.pipeline.division import Division, Homes
from autoplan.pipeline.report import plan_of
from autoplan.pipeline.stages import StageGraph
from autoplan.pipeline.storage import stored_layout, working_layout
from autoplan.plan import Mesh, Plan
from autoplan.schedule import Sharding
from autoplan.search import saved
from autoplan.search.costs import Machine, Optimizer
from autoplan.search.memory import trained_parameters
from autoplan.search.planner import Planner, Target
from autoplan.search.space import Analysis, Demands
from cost_models import Group, format_bytes

# The ILP takes every weight to be split evenly among the replicas. This much is left for those that are not.
MARGIN = 0.995
# These recipes keep whole weights and optimizer state on each replica.
_UNSHARDED = ("ddp", "tp")


@dataclass(frozen=True)
class StagePlanner(Planner):
    stage_machine: Machine | None = None

    def machine(self) -> Machine:
        assert self.stage_machine is not None
        return self.stage_machine


class Solved(NamedTuple):
    plan: Plan
    cost: Microstep
    # Of its parameters, in their order.
    working: list[Layout]


class PipelinePlanner:
    def __init__(self, whole: Planner, division: Division, homes: Homes | None = None) -> None:
        """`whole` is for the whole graph and mesh. `homes` are those of an earlier plan."""
        self.whole, self.division, self.arrangement = whole, division, division.arrangement
        machine, arrangement = whole.machine(), self.arrangement
        groups = arrangement.in_stage(machine.groups, Group(1, 1))
        between = Group(1, 1) if arrangement.axis is None else machine.groups[arrangement.axis]
        self.costs = StepCosts(arrangement, replace(machine, mesh=arrangement.stage_mesh, groups=groups), between)
        self.layouts: dict[str, Layout] = dict(homes.layouts) if homes else {}
        self.is_sharded = whole.options.strategy not in _UNSHARDED
        self.known: dict[Hashable, list[Solved]] = {}
        self.solved: dict[int, Solved] = {}
        if homes and (strays := [n for n, ranks in division.holders.items() if set(ranks) - set(homes.ranks(n))]):
            raise InputError(f"a stage that does not hold {strays[0]!r} would need it")

    def search(self, seconds: float) -> Plan:
        """Raises DoesNotFitError at the first stage that does not fit."""
        deadline, stages = time.monotonic() + seconds, self.division.stages
        unsolved = {stage.structure for stage in stages}
        for rank in range(self.arrangement.ranks):
            mine = range(rank, len(stages), self.arrangement.ranks)
            in_flight = self.costs.in_flight(rank, dict.fromkeys(mine, 1))
            for index in mine:
                share = (deadline - time.monotonic()) / max(len(unsolved), 1)
                self._solve(index, max(in_flight[index], 1), self._room(index, mine, in_flight), max(share, 0.1))
                unsolved.discard(stages[index].structure)
        return self._plan()

    def adopt(self, plan: Plan) -> Plan:
        """A saved plan, checked and costed again. Raises InputError, with the reason, if it does not apply."""
        assert plan.pipeline is not None
        checked: dict[Hashable, Solved] = {}
        for index, (stage, entry) in enumerate(zip(self.division.stages, plan.pipeline.stages, strict=True)):
            demands = self._demands(stage)
            if (key := (_kind(stage, demands), entry.plan)) not in checked:
                planner, its = self._planner(stage, demands, 1), plan.pipeline.plans[entry.plan]
                sharding = saved.decode(stage.graph, its.program, self.arrangement.replica_mesh)
                saved.check(planner.space(fold=False), sharding)
                checked[key] = self._solved(planner, planner.plan_of(sharding, its.solver), sharding)
            self._settle(index, checked[key])
        return self._plan()

    def _solve(self, index: int, in_flight: int, room: float, seconds: float) -> None:
        stage = self.division.stages[index]
        demands = self._demands(stage)
        alike = self.known.setdefault(_kind(stage, demands), [])
        found = next((each for each in alike if self._needs(stage, each, in_flight) <= room), None)
        if found is None:
            planner = self._planner(stage, demands, in_flight)
            limit = max(int(room * MARGIN), 1) if room < math.inf else None
            planner = replace(
                planner, options=planner.options.model_copy(update={"memory": limit, "time_limit": seconds})
            )
            plan = planner.search_nearest()
            found = self._solved(planner, plan, saved.decode(stage.graph, plan.program, plan.mesh.shape))
            if (excess := self._needs(stage, found, in_flight) - room) > 0 and len(
                self.division.stages
            ) == self.arrangement.ranks:
                raise self._shortfall(index, int((self.whole.limit or 0) + excess))
            alike.append(found)
        self._settle(index, found)

    def _room(self, index: int, mine: Sequence[int], in_flight: Mapping[int, int]) -> float:
        """The memory for a stage. Stages of one rank share theirs, in proportion to their weights and activations."""
        if self.whole.limit is None:
            return math.inf
        stages, left = self.division.stages, float(self.whole.limit - self._input_bytes)
        left -= sum(self._in_transit(stages[other]) for other in mine)
        done = {other: self.solved[other] for other in mine if other in self.solved}
        left -= sum(self._needs(stages[i], its, in_flight[i]) - its.cost.working.total() for i, its in done.items())
        sizes = {other: self._size(stages[other], in_flight[other]) for other in mine if other not in done}
        running = max((its.cost.working.total() for its in done.values()), default=0)
        return min(left * sizes[index] / sum(sizes.values()), left - max(running, 0))

    def _size(self, stage: StageGraph, in_flight: int) -> float:
        made = [
            value.nbytes()
            for node in stage.graph.of_kind("op")
            if not (node.backward or node.is_view)
            for value in node.outputs
        ]
        weights = sum(value.nbytes() for value in map(stage.stored, stage.parameters.values()))
        return 1 + 2 * weights + in_flight * sum(made) / 4 + 2 * max(made, default=0)

    def _needs(self, stage: StageGraph, solved: Solved, in_flight: int) -> int:
        during, _ = self.costs.state(list(weights_of(stage, self._stored(stage, solved)).values()))
        return during.total() + in_flight * solved.cost.kept + solved.cost.working.total()

    def _in_transit(self, stage: StageGraph) -> int:
        machine = self.costs.machine
        sent, received = (
            sum(
                machine.nbytes(value, self._between_stages(value))
                for n in stage.graph.of_kind(kind)
                for value in n.inputs + n.outputs
            )  # type: ignore[arg-type]
            for kind in ("sent", "received")
        )
        return self.costs.in_transit(sent, received)

    @property
    def _input_bytes(self) -> int:
        """Every rank has the whole batch, and what is computed from it up front."""
        made = (node for node in self.division.microbatch.up_front if not node.is_view)
        return sum(value.nbytes() for node in {*made, *self.whole.graph.of_kind("input")} for value in node.outputs)

    def _planner(self, stage: StageGraph, demands: Demands, in_flight: int) -> StagePlanner:
        arrangement, machine = self.arrangement, self.costs.machine
        groups = tuple(
            Group(1, 1) if size == 1 else group
            for size, group in zip(arrangement.replica_mesh, machine.groups, strict=True)
        )
        optimizer = Optimizer(bytes_per_element=self._bytes_beside_weights(stage), steps=False)
        machine = replace(
            machine, mesh=arrangement.replica_mesh, groups=groups, optimizer=optimizer, in_flight=in_flight
        )
        names = arrangement.mesh.names and arrangement.in_stage(arrangement.mesh.names, "stage")
        target = Target(machine.cluster, Mesh(shape=arrangement.replica_mesh, names=names))
        return StagePlanner(Analysis(stage.graph), target, self.whole.options, demands, machine)

    def _bytes_beside_weights(self, stage: StageGraph) -> float:
        """For each element of a working weight: its gradient's sum, and its share of what is stored."""
        largest = max(
            trained_parameters(stage.graph), key=lambda node: (node.outputs[0].nbytes(), node.label), default=None
        )
        if largest is None:
            return 0
        stored, shards = stage.stored(largest), self.arrangement.replicas if self.is_sharded else 1
        is_copy = shards > 1 or stored.dtype != largest.outputs[0].dtype
        state = self.costs.machine.optimizer.state_bytes(stored, (1024,)) / 1024
        return sum_dtype(stored.dtype).itemsize + (state + is_copy * stored.dtype.itemsize) / shards

    def _demands(self, stage: StageGraph) -> Demands:
        arrangement, layouts = self.arrangement, {}
        for node in stage.graph.nodes:
            if node.kind in ("sent", "received"):
                layouts[node] = self._between_stages((node.inputs + node.outputs)[0])
            elif node.kind == "parameter" and node.label in self.layouts:
                layouts[node] = layout = working_layout(self.layouts[node.label], arrangement.replicating)
                if not (is_consistent(layout) and is_storable(node.outputs[0].shape, layout, arrangement.replica_mesh)):
                    raise InputError(f"{node.label!r} cannot be gathered over the replicas alone")
            elif pin := self._pin(node, stage):
                layouts[node] = pin
        return Demands(layouts)

    def _pin(self, node: Node, stage: StageGraph) -> Layout | None:
        """A pin means the same words for a microbatch as for the batch."""
        whole, arrangement = self.whole, self.arrangement
        origin = self.division.microbatch.origins.get(stage.origins.get(node, node))
        if origin is None or origin not in whole.settled.layouts or not node.outputs:
            return None
        if node.kind == "input" and (whole.options.inputs == "local" or origin.kind != "input"):
            return None
        words = format_layout(whole.settled.layouts[origin], origin.outputs[0].shape, arrangement.mesh.shape)
        if arrangement.axis is not None and words[arrangement.axis] != R:
            raise InputError(f"the pin on {origin.label!r} splits the pipeline's axis, where it must have R")
        return parse_layout(arrangement.in_stage(words, R), node.outputs[0].shape, arrangement.replica_mesh)

    def _between_stages(self, value: Value) -> Layout:
        return _spread(value.shape, self.arrangement.replica_mesh)

    def _solved(self, planner: StagePlanner, plan: Plan, sharding: Sharding) -> Solved:
        working = [sharding.strategies[node].outputs[0] for node in planner.graph.of_kind("parameter")]
        return Solved(plan, microstep(planner.graph, sharding, planner.machine()), working)

    def _stored(self, stage: StageGraph, solved: Solved) -> dict[str, Layout]:
        arrangement, trained, layouts = self.arrangement, trained_parameters(stage.graph), {}
        for (name, node), working in zip(stage.parameters.items(), solved.working, strict=True):
            axes = arrangement.replicating if self.is_sharded and node in trained else ()
            layouts[name] = self.layouts.get(name) or stored_layout(
                node.outputs[0].shape, working, arrangement.stage_mesh, axes
            )
        return layouts

    def _settle(self, index: int, solved: Solved) -> None:
        """A tied weight has one layout, so its other stages must follow."""
        self.solved[index] = solved
        self.layouts |= self._stored(self.division.stages[index], solved)

    def weights(self, rank: int) -> list[Weight]:
        found: dict[str, Weight] = {}
        for stage in self.division.stages[rank :: self.arrangement.ranks]:
            found |= {
                name: weight
                for name, weight in weights_of(stage, self.layouts).items()
                if weight.is_trained or name not in found
            }
        return [weight._replace(holders=len(self.division.holders[name])) for name, weight in found.items()]

    def _plan(self) -> Plan:
        ranks, solved = self.arrangement.ranks, [self.solved[index] for index in range(self.arrangement.stages)]
        weights = [self.weights(rank) for rank in range(ranks)]
        peaks = [
            self.costs.peak(rank, weights[rank], {i: solved[i].cost for i in range(rank, len(solved), ranks)})
            + Counter({"buffers and inputs": self._input_bytes})
            for rank in range(ranks)
        ]
        fullest = max(range(ranks), key=lambda rank: peaks[rank].total())
        if peaks[fullest].total() > (self.whole.limit or math.inf):
            raise self._shortfall(fullest, peaks[fullest].total())
        return plan_of(self.whole, self.division, self.costs, [(s.plan, s.cost) for s in solved], weights, peaks)

    def _shortfall(self, stage: int, needed: int) -> DoesNotFitError:
        arrangement = self.arrangement
        where = f"Stage {stage} of {arrangement.stages}" if arrangement.stages > 1 else "It"
        return DoesNotFitError(
            f"No plan fits in {format_bytes(self.whole.limit or 0)} of memory per device. The smallest found is on a "
            f"mesh of {arrangement.mesh.shape}, with {arrangement.microbatches} microbatches. {where} needs "
            f"{format_bytes(needed)}.\nUse more devices, shorter rows or a higher `memory`.",
            needed,
        )


def _kind(stage: StageGraph, demands: Demands) -> Hashable:
    """Equal for stages that one plan can serve."""
    return stage.structure, frozenset((node.name, layout) for node, layout in demands.layouts.items())


def _spread(shape: Shape, mesh: Shape) -> Layout:
    """Each axis splits the first dimension that it divides, so that no byte crosses between stages twice."""
    left, layout = list(shape), []
    for ranks in mesh:
        dim = next((dim for dim, size in enumerate(left) if ranks > 1 and size and size % ranks == 0), None)
        layout.append(R if dim is None else Split(dim, shape[dim] // left[dim], ranks))
        if dim is not None:
            left[dim] //= ranks
    return tuple(layout)  # type: ignore[arg-type]
