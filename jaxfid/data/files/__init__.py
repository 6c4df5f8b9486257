"""Tables of text, from files and from the hub."""
