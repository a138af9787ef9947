"""The papers' tables and figure, from saved scores. Nothing here needs torch."""
