"""The small base that everything needs: errors, imports, collectives, seeding, trees, moments and users' state."""
