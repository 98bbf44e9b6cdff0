"""All that exists only for an earlier release. No other part of the package names one."""
