"""Studies that score a task under several conditions."""
