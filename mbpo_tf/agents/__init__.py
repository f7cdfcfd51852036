"""One algorithm per file. An agent never sees an environment, a file or a logger."""
