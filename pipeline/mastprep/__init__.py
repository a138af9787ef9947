"""From an archive of shots to token stores."""
