"""Agreement statistics: arrays in, arrays out."""
