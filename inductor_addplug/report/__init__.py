"""The decision taken at each site: logged, collected and printed."""

from .recording import collecting, is_watched, op_name, record
from .records import Finding, Refusal, Report, Site

__all__ = ["Finding", "Refusal", "Report", "Site", "collecting", "is_watched", "op_name", "record"]
