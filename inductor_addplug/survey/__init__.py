"""What `explain` learns beside the decisions: places, sizes, launches, and what we never saw."""

from .watching import Survey, see_ascend_calls, see_schedule, see_sites, surveying

__all__ = ["Survey", "see_ascend_calls", "see_schedule", "see_sites", "surveying"]
