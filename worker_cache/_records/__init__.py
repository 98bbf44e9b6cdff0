"""Keys in, checked records out: the folders, the two stores, and the state that the processes of a run share."""
