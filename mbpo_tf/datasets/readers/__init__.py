"""From a source to a `Log`. `sources` picks the reader, and `gathering` checks what any reader found."""
