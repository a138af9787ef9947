"""Signals, tasks, protocols, codec sizes and recipes; installed as `tokacore.configs`."""
