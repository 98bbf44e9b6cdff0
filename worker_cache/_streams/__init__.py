"""Records a stream on one pass and replays it on the next."""
