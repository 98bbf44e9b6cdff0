"""Get-or-decode over one store: records, manifests, identity, checks, the budget and the counters."""
