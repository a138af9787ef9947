"""From token stores to trained and scored models."""
