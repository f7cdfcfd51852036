"""Offline datasets. `loading.read_transitions` is the one path from a file to its transitions:

1. `readers/` gives the file's rows as a `Log`, whatever its layout.
2. `matching` and `column_order` fit the log's columns to the task.
3. `steps/` finds which rows follow each other and where episodes end, and gives a `Dataset`.

`preparation` then packs the transitions for a run.
"""
