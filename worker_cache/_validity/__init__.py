"""Whether a cache may be read and written: identities, changes after wrapping, spot checks, and the guard over them."""
