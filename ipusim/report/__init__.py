"""A profile as a web page, and as a trace for Perfetto. Users reach these through `Profile.save`."""

from ipusim.report.html import notebook_summary, page
from ipusim.report.perfetto import trace

__all__ = ["notebook_summary", "page", "trace"]
