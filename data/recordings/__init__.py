"""Reading a user's recordings.

`files` turns each kind of file into a `Table`: through `text`, `headers` and `cells` if it is a
grid of cells, or through `arrays`. `columns` and `clock` then find the table's sequences, and
`recording` gathers them.
"""
