"""Run folders into figures, tables and a page. `writing.write_report` is the way in."""
