"""Reading, writing and importing dynamics models."""
