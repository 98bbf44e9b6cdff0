"""One file for each library whose readers we know. None of those libraries is imported."""
