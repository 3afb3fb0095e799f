"""The guard of a dry run: what the job writes goes to a scratch folder, or is refused."""
