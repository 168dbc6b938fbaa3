"""Ray Train. It reads Delta through delta-rs, so a training node needs no Java."""
