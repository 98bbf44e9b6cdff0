"""What a cache is on disk: records, manifests, folders and the room that they may take. It does not import torch."""
