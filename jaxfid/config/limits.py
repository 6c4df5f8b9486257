"""Bounds on input, set well above real use so that a wrong file fails at once."""

FILE_BYTES = 1 << 30
CELL_CHARACTERS = 1_000_000
SEGMENTS_PER_PROMPT = 50_000
NESTING = 32
WORKBOOK_CELLS = 50_000_000
