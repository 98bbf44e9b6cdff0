"""What we need of torch beyond its everyday interface. Each use of a private name has a probe and a fallback."""
