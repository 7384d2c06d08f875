"""A plan as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

from functools import cache
from importlib import resources
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup

from autoplan.plan import Alternative, Plan, Profile
from autoplan.report import charts, summary, tables
from autoplan.report.text import printable, shortened
from autoplan.report.tree import module_tree
from autoplan.report.wording import sentence
from cost_models import format_bytes, format_seconds

LANE_HEIGHT = 30
MEMORY_HEIGHT = 200
MOST_ROWS = 500
# From the bottom up: what stays all through the step, then what comes and goes.
_MEMORY_ORDER = ("weights", "optimizer state", "buffers and inputs", "gradients", "gathered weights", "activations")


class Lane(NamedTuple):
    name: str
    areas: list[charts.Area]


def html_page(plan: Plan) -> str:
    activations = {module.name: module.activations for module in plan.profile.modules} if plan.profile else {}
    return _template().render(
        plan=plan,
        summary=summary,
        tables=tables,
        sentence=sentence(plan),
        timeline=plan.profile and _timeline(plan, plan.profile),
        memory=plan.profile and _memory(plan, plan.profile),
        rivals=_rivals(plan),
        tree=module_tree(plan, activations),
        width=charts.WIDTH,
        most_rows=MOST_ROWS,
    )


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True, finalize=_as_text
    )
    environment.filters.update(seconds=format_seconds, bytes=format_bytes, cause=tables.cause_name)
    return environment.from_string(resources.files(__package__).joinpath("page.html").read_text("utf-8"))


def _as_text(value: Any) -> Any:
    return printable(shortened(value)) if isinstance(value, str) and not isinstance(value, Markup) else value


def _timeline(plan: Plan, profile: Profile) -> dict[str, Any]:
    lanes = [Lane("device", charts.stacked(profile.device, LANE_HEIGHT))]
    for index, axis in enumerate(profile.axes):
        if series := profile.links.get(str(index)):
            name = f"axis {tables.axis_name(plan, index)[:8]}, {'network' if axis.nodes > 1 else 'in node'}"
            lanes.append(Lane(name, charts.stacked({"sending": series}, LANE_HEIGHT)))
    return {
        "lanes": lanes,
        "height": LANE_HEIGHT,
        "causes": [*profile.device, *["sending"] * (len(lanes) > 1)],
        "ticks": charts.ticks(plan.estimate.step_time_s, charts.WIDTH, format_seconds),
        "backward": charts.WIDTH * profile.backward_from,
    }


def _memory(plan: Plan, profile: Profile) -> dict[str, Any]:
    """A limit far above the peak is left off the chart, which would otherwise be flat."""
    peak, limit = plan.estimate.peak_memory_bytes or 1, plan.settings.memory_bytes
    is_near = limit is not None and limit < 8 * peak
    top = max(peak, limit or 0) if is_near else peak
    causes = [cause for cause in dict.fromkeys([*_MEMORY_ORDER, *profile.memory]) if cause in profile.memory]
    return {
        "areas": charts.stacked({c: profile.memory[c] for c in causes}, MEMORY_HEIGHT, charts.FULL * top / peak),
        "height": MEMORY_HEIGHT,
        "causes": causes,
        "ticks": charts.ticks(top, MEMORY_HEIGHT, format_bytes),
        "limit": MEMORY_HEIGHT * (1 - (limit or 0) / top) if is_near else None,
    }


def _rivals(plan: Plan) -> list[tuple[Alternative, dict[str, float]]]:
    """Each with the percentages of the slowest one's step that its causes take."""
    rivals = [Alternative.of("this plan", plan), *plan.alternatives] if plan.alternatives else []
    slowest = max((sum(each.time_s.values()) for each in rivals), default=0) or 1
    return [(each, {cause: 100 * s / slowest for cause, s in each.time_s.items() if s}) for each in rivals]
