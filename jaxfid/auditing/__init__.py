"""An audit: which candidate can stand in for the target, for which claim, and how surely."""
