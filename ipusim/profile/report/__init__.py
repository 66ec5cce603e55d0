"""A profile as a web page, and as a trace for Perfetto. Users reach these through `Profile.save`."""

from ipusim.profile.report.html import notebook_summary, page, render
from ipusim.profile.report.perfetto import trace

__all__ = ["notebook_summary", "page", "render", "trace"]
