"""Every use of a private name of torch, each with a probe and a fallback."""
