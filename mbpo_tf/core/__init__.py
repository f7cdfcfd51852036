"""What every other part uses: errors, seeding, storage, transitions, and users' code."""
