"""One file for each library whose pipelines we know. None of those libraries is imported."""
