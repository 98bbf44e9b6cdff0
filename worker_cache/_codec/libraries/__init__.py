"""Types of other libraries, as plain data. Rebuilding one runs no code from the cache, and imports only its library."""
