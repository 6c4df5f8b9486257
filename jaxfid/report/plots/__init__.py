"""An analysis's table as a figure for print. matplotlib is slow to import, so it stays here."""
