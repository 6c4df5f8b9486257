"""An audit's decisions and its stand-in, as typed values. `report` puts them into words."""
