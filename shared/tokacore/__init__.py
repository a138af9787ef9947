"""What preparation and training must agree on: signals, tasks, windows, codecs and the store format."""
