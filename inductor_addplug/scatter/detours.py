"""The calls of a dynamic graph that go round the ordering, by their sizes."""

from collections.abc import Sequence

import sympy
from torch._inductor import ir

from ..inductor.gates import SHUT, Gate, in_order
from ..sites.scatter import ScatterSite
from .plan_types import Count, ScatterPlan, Segments, TouchedRows


def detour_gate(site: ScatterSite, plan: ScatterPlan) -> Gate:
    """It is open for the calls that take the plan's detour."""
    if not isinstance(plan, Segments | Count | TouchedRows) or not plan.detour:
        return SHUT
    sizes = ir.convert_shape_to_inductor([site.row_count, site.entry_count, site.column_count])
    return sympy.Or(*(in_order(region.orders(*sizes)) for region in plan.detour.regions))


def sort_gate(sites: Sequence[ScatterSite], plans: Sequence[ScatterPlan]) -> Gate:
    """It is open for the calls in which some of the sites read their ordering."""
    return ~sympy.And(*map(detour_gate, sites, plans))
