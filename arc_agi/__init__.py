"""The tasks, features, model, pretraining and solver of arc.py."""
