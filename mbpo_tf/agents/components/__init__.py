"""The networks and steps that algorithms share. Their observations are standardised already."""
