"""The scores that the paper's authors released: reading, joining and writing their layout."""
