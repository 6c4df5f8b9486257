"""An audit: which candidate is a faithful surrogate, for which claim, and how surely."""
