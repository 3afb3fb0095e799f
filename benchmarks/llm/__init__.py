"""The published language-model runs of recipes/, rebuilt and predicted."""
