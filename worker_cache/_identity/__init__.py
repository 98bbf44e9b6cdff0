"""What makes two caches the same: the code that decoding reaches, and the state that it works on."""
